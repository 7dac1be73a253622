"""Pairs pictures with the files that label one each, and which have their names in another folder."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from binfeed.core.doubts import doubt
from binfeed.core.errors import BinfeedError
from binfeed.core.names import visible
from binfeed.core.text import printable, some_names
from binfeed.data.labels.folders import SPLIT, split_rank
from binfeed.data.labels.text import read_lines
from binfeed.data.labels.tree import IMAGE_SUFFIXES, FileTree, walk_files

ENDING = re.compile(
    r"([_.-](mask|label|seg|segmentation|gt|lr|hr|gt(Fine|Coarse)_\w+|leftImg8bit)|_?x[2348])$", re.IGNORECASE
)
"""What datasets add to the name of a picture, or of its mask or target."""

_SPLITS = ("val", "test", "train", "trainval")
_TWIN_FOLDERS = {"images", "labels", "jpegimages", "annotations", "leftimg8bit", "gtfine"}


class Pair(NamedTuple):
    """A picture's source and its file of labels, where they exist. `name` is the file's `name_of`."""

    name: str
    source: str | None
    file: Path | None


def name_of(path: str) -> str:
    """Give a path without its suffix, and in one Unicode form."""
    return unicodedata.normalize("NFC", posixpath.splitext(path)[0])


def pair_files(tree: FileTree, folder: Path, suffix: str) -> list[Pair]:
    """Pair the files of this suffix in `folder` with the tree's pictures."""
    files = {name_of(file.source): folder / file.source for file in walk_files(folder, (suffix,)).files}
    return pair_named(tree, folder, files)


def pair_named(
    tree: FileTree, folder: Path, files: Mapping[str, Path], name_of_picture: Callable[[str], str] = name_of
) -> list[Pair]:
    """Pair some files in `folder`, given by their names, with the tree's pictures.

    Either may be the wider, as a dataset's root is beside labels/val. Only that part of it is taken whose
    names fit the other. Where several do, it is the one whose path ends most like the other's.
    """
    pictures = {
        source: name_of_picture(posixpath.basename(source) if tree.in_shards else source)
        for source, *_ in tree.files
        if source.lower().endswith(IMAGE_SUFFIXES)  # a parquet row's number is no name
    }
    names = set(pictures.values())
    parts = {(head, "") for name in names for head, rest in _cuts(name) if rest in files}
    parts |= {("", head) for name in files for head, rest in _cuts(name) if rest in names}
    if not parts:
        return [Pair(name, None, file) for name, file in files.items()]
    ends = {part: [_backwards(tree.root / part[0]), _backwards(folder / part[1], "masks")] for part in parts}
    likeness = {part: len(os.path.commonprefix(paths)) for part, paths in ends.items()}  # noqa: RUF071
    highest = max(likeness.values())
    best = sorted(part for part in parts if likeness[part] == highest)
    if len(best) > 1:
        raise BinfeedError(
            f"The names in {printable(folder)} fit those in {printable(tree.root)} in several folders: "
            f"{some_names([''.join(part) or '.' for part in best])}. Give the one that is meant."
        )
    _require_same_split(*ends[best[0]])
    of_pictures, of_files = best[0]
    wanted = {
        source: of_files + name.removeprefix(of_pictures)
        for source, name in pictures.items()
        if name.startswith(of_pictures)
    }
    taken = set(wanted.values())
    pairs = [Pair(name, source, files.get(name)) for source, name in wanted.items()]
    lone = (name for name in files if name.startswith(of_files) and name not in taken)
    return pairs + [Pair(name, None, files[name]) for name in lone]


def in_split(lists: Path, pairs: Sequence[Pair], split: str | None) -> list[Pair]:
    """Choose the pairs that the split's list in the folder `lists` names, or else all that have a file."""
    splits = [name for name in _SPLITS if os.path.isfile(lists / f"{name}.txt")]
    if split is None:
        if len({name[:5] for name in splits}) > 1:
            finding = f"The samples are of several splits: {some_names(splits, 4)}."
            doubt("mixed-splits", finding, f"Choose one, as with --split {splits[0]}")
        return [pair for pair in pairs if pair.file]
    if not os.path.isfile(path := lists / f"{split}.txt"):
        way_out = f"Give --split one of {some_names(splits, 4)}" if splits else "Leave --split out"
        raise BinfeedError(f"There is no {printable(os.path.normpath(path))}. {way_out}.")
    by_name = {pair.name: pair for pair in pairs}
    names = (name_of(f"{visible(line)}.xml") for _, line in read_lines(path))
    return [by_name.get(name, Pair(name, None, None)) for name in names]


def require_pairs(path: Path, tree: FileTree, pairs: list[Pair], way_out: str = "") -> None:
    """Refuse labels of which none is for a picture."""
    if not any(pair.source and pair.file for pair in pairs):
        example = f", such as {printable(pairs[0].name)}" if pairs else ""
        raise BinfeedError(
            f"No picture in {printable(tree.root)} has the name of a file of labels in {printable(path)}"
            f"{example}. Give the pictures and the labels of one split{way_out}."
        )


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a path into leading folders and the rest."""
    starts = [0, *(index + 1 for index, char in enumerate(name) if char == "/")]
    return ((name[:start], name[start:]) for start in starts)


def _backwards(folder: Path, *more_twins: str) -> list[str]:
    """List a path's names from its end, with "" for those in which pictures and their labels differ."""
    names = reversed(Path(os.path.abspath(folder)).parts)
    return ["" if name.lower() in (*_TWIN_FOLDERS, *more_twins) else name for name in names]


def _require_same_split(pictures: list[str], labels: list[str]) -> None:
    """Doubt folders of two splits. Their names may fit by chance, as where each counts its files from 1."""
    names = zip(filter(None, pictures), filter(None, labels), strict=False)
    one, other = next((pair for pair in names if pair[0] != pair[1]), ("", ""))
    if SPLIT.fullmatch(one) and SPLIT.fullmatch(other) and split_rank(one) != split_rank(other):
        finding = f"The pictures are those of {printable(one)}, and the labels those of {printable(other)}."
        doubt("other-split", finding, "Give both of one split")
