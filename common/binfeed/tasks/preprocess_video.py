"""The earlier entry point for an mmaction2 config, over `tasks.preprocess`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from binfeed.sources.options import SourceOptions
from binfeed.tasks.preprocess import Preprocessed, preprocess
from binfeed.tasks.sources import open_source


def preprocess_video(
    name: str, out: Path, *, cfg_options: Sequence[str], ann_file: Path | None, data_root: Path, **how: Any
) -> Preprocessed:
    options = SourceOptions(config=name, cfg_options=cfg_options, ann_file=ann_file)
    return preprocess(open_source(data_root, options), out, **how)
