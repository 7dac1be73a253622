"""The earlier entry point for an mmpretrain config, over `tasks.preprocess`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from binfeed.sources.options import SourceOptions
from binfeed.tasks.preprocess import Preprocessed, preprocess
from binfeed.tasks.sources import open_source


def preprocess_mmpretrain(
    name: str, cfg_options: Sequence[str], data_root: Path | None, out: Path, **how: Any
) -> Preprocessed:
    return preprocess(open_source(data_root, SourceOptions(config=name, cfg_options=cfg_options)), out, **how)
