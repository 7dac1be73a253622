"""Doubts a dataset without --labels that holds its pictures' masks or targets too."""

import posixpath
import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from PIL import Image

from binfeed.core.doubts import unsettled
from binfeed.core.target_files import TARGET_FORMATS, is_photo
from binfeed.core.text import printable, shell_word
from binfeed.data.labels.pairing import ENDING
from binfeed.data.labels.tree import FileTree

_TARGET_FOLDER = re.compile(
    r"(^|[\W_])(masks?|labels?|ann(otation)?s?|segs?|segmentation\w*|gt(fine|coarse)?|hr|targets?)$",
    re.IGNORECASE,
)
_OF_PICTURES = ("gt", "hr", "target", "targets")
_IF_SAMPLES = "If all are samples, pass --class-map folders."


def doubt_masks(tree: FileTree) -> None:
    """Look for a folder, named as labels are, whose files have namesakes, or for files that come in pairs."""
    sources = [file.source for file in tree.files]
    if 4 * sum(not source.lower().endswith((".jpg", ".jpeg")) for source in sources) < len(sources):
        return  # which keeps ImageNet's listing quick
    folders: dict[str, list[str]] = defaultdict(list)
    for source in sources:
        folder, name = posixpath.split(source)
        folders[folder].append(ENDING.sub("", posixpath.splitext(name)[0]))
    holders = {folder: _holder(folder) for folder in folders}
    pictures = {name for folder, names in folders.items() if not holders[folder] for name in names}
    for folder, names in folders.items():
        if (holder := holders[folder]) and 2 * len(pictures.intersection(names)) > len(set(names)):
            first = next(source for source in sources if posixpath.dirname(source) == folder)
            if not holder.lower().endswith(_OF_PICTURES) and _is_photo(tree.root / first):
                continue  # of people with masks, say
            way_out = f"Pass --labels {shell_word(tree.root / holder)}"
            if tree.archive:
                way_out = "Unpack that folder, and pass it as --labels"
            unsettled(
                f"In {printable(tree.root)}, {printable(holder)} seems to hold the other pictures' masks or "
                f"targets. {way_out}, or give only the folder of pictures. {_IF_SAMPLES}"
            )
            return
    pairs = sum(count == 2 for names in folders.values() for count in Counter(names).values())
    if pairs > max(2, len(sources) / 3):
        unsettled(
            f"The pictures in {printable(tree.root)} come in pairs of one name, as with their masks. Give "
            f"--labels a list with a picture and its mask on each line. {_IF_SAMPLES}"
        )


def _holder(folder: str) -> str:
    """Give the path up to its first folder that is named as labels are, or ""."""
    parts = folder.split("/")
    return next(("/".join(parts[:n]) for n, part in enumerate(parts, 1) if _TARGET_FOLDER.search(part)), "")


def _is_photo(path: Path) -> bool:
    with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return is_photo(Image.open(path, formats=TARGET_FORMATS))
    return False
