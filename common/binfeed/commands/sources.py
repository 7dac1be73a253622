"""The table of sources, and the one way from a target to its source."""

import os
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

from binfeed.core.errors import BinfeedError
from binfeed.core.text import shell_word
from binfeed.data.sources.options import NO_OPTIONS, SourceOptions
from binfeed.data.sources.source import Source

SOURCES: dict[str, Literal["config", "path", "path to check"]] = {
    "binfeed.data.mmpretrain.source:MmpretrainSource": "config",
    "binfeed.data.video.source:VideoConfigSource": "config",
    "binfeed.data.images.cifar.source:CifarSource": "path",
    "binfeed.data.video.source:VideoFolder": "path to check",
    "binfeed.data.sources.batch_set:BatchSetSource": "path to check",
    "binfeed.data.images.packed.archive:ArchiveSource": "path",
    "binfeed.data.images.packed.parquet:ParquetSource": "path",
    "binfeed.data.images.source:ImageFolder": "path",
}
"""Each source, and what it is opened from. The first to claim a target has it, and the last takes any folder.

A module is imported only when its turn comes, so a command on a folder loads no code for configs.
"""


def open_source(
    target: str | Path | None, options: SourceOptions = NO_OPTIONS, *, only_checking: bool = False
) -> Source:
    """Open the source that claims `target`, and refuse options that it would not honour. Nothing is listed.

    With `options.config`, the target is the root of that config's data, and may be None.
    `only_checking` also allows what cannot be preprocessed: a batch set, or a folder of videos.
    """
    allowed = ["config"] if options.config else ["path", "path to check"] if only_checking else ["path"]
    kinds = []
    for name, opened_from in SOURCES.items():
        if opened_from in allowed:
            source: Source = resolve_name(name)(target, options, only_checking=only_checking)
            if source.claims():
                source.refuse_other_flags()
                return source
            kinds.append(source.kind)
    kinds = [*reversed(kinds), *(["an OpenMMLab config"] if only_checking else [])]
    fault = (
        "is not a folder, nor a file that binfeed reads" if os.path.exists(str(target)) else "does not exist"
    )
    raise BinfeedError(
        f"{shell_word(str(target))} {fault}. Give {', '.join(kinds[:-1])} or {kinds[-1]}. "
        "A folder's list goes in --labels. An archive is a .tar, .tar.gz or .zip."
    )
