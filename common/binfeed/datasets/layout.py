"""Recognises a root whose folders are not classes, and finds the one that was meant."""

import re
from collections.abc import Iterable
from pathlib import Path

from binfeed.datasets.imagenet import is_wnid
from binfeed.datasets.order import natural_key
from binfeed.errors import BinfeedError
from binfeed.text import printable, shell_word, some_names

# The folders that hold images, at any depth, each with its own such folders.
Outline = dict[str, "Outline"]

_SPLIT = re.compile(r"(val|valid|validation|eval|evaluation|test|testing|train|training)([\d_.-].*)?", re.I)
_SPLIT_PREFERENCE = ("val", "eva", "tes", "tra")


def outline_of(folders: Iterable[str]) -> Outline:
    """The outline of these POSIX paths, in natural order."""
    outline: Outline = {}
    for folder in sorted(filter(None, folders), key=lambda path: [*map(natural_key, path.split("/"))]):
        level = outline
        for name in folder.split("/"):
            level = level.setdefault(name, {})
    return outline


def refuse_splits(root: Path, outline: Outline) -> None:
    if splits := _splits(outline):
        raise BinfeedError(
            f"{printable(root)} holds splits, not classes: {some_names(splits)}. "
            f"Give one split, such as {shell_word(_class_root(root, outline))}"
        )


def refuse_wrapper(root: Path, outline: Outline) -> None:
    if (meant := _class_root(root, outline)) != root:
        raise BinfeedError(
            f"The class folders are not directly in {printable(root)}, but deeper. "
            f"Give the folder that holds them: {shell_word(meant)}"
        )


def _splits(outline: Outline) -> list[str]:
    """The folders that are splits, the best to evaluate on first. A `train` among vehicles is a class."""
    matches = {name: match for name in outline if (match := _SPLIT.fullmatch(name))}
    plain = [name for name, match in matches.items() if not match[2] or match[2].isdigit()]
    kinds = {name[:3].lower() for name in matches}
    hold_classes = any(_holds_classes(outline[name]) for name in matches)
    fill_the_root = len(matches) == len(outline) and (len(kinds) > 1 or len(plain) == len(outline) == 1)
    outweigh_the_rest = len({name[:3].lower() for name in plain}) > 1 and 2 * len(plain) >= len(outline)
    if not (hold_classes or fill_the_root or outweigh_the_rest):
        return []
    return sorted(matches, key=lambda name: _SPLIT_PREFERENCE.index(name[:3].lower()))


def _holds_classes(outline: Outline) -> bool:
    """One folder alone, as in `cat/images/`, is no sign of classes unless it is a WordNet id."""
    while len(outline) == 1 and not any(map(is_wnid, outline)):
        [outline] = outline.values()
    return bool(outline)


def _class_root(root: Path, outline: Outline) -> Path:
    while not any(map(is_wnid, outline)):
        wrappers = (
            _splits(outline)
            or [name for name, inside in outline.items() if any(map(is_wnid, inside))]
            or (list(outline) if len(outline) == 1 and _holds_classes(outline) else [])
        )
        if not wrappers:
            break
        root, outline = root / wrappers[0], outline[wrappers[0]]
    return root
