"""Reads YOLO's text files, from their folder or by way of a data.yaml."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from binfeed.core.boxes import Box, Objects
from binfeed.core.doubts import doubt, left_out, unsettled
from binfeed.core.errors import BinfeedError
from binfeed.core.names import visible
from binfeed.core.progress import note
from binfeed.core.text import counted, printable, some_names
from binfeed.data.labels.boxes.annotations import NO_PICTURE, Annotations, Entry, checked, with_boxes
from binfeed.data.labels.dataset import BAD_ENTRY, Fault
from binfeed.data.labels.folders import SPLIT
from binfeed.data.labels.pairing import Pair, name_of, pair_files, require_pairs
from binfeed.data.labels.table import whole_number
from binfeed.data.labels.text import read_lines, read_text
from binfeed.data.labels.tree import FileTree

_BACKGROUND = Objects((), normalized=True)
_BOX_WORDS = 5
_BEYOND_A_SHARE = 2  # a box may overhang, but this is a pixel, or the mark of a visible keypoint


class _DataYaml(msgspec.Struct):
    path: str = ""
    names: list[str] | dict[int, str] = []
    kpt_shape: Any = None


def read_yolo_folder(folder: Path, tree: FileTree, _split: str | None) -> Annotations:
    require_pairs(folder, tree, pairs := pair_files(tree, folder, ".txt"))
    entries, lengths = _read_pairs(pairs)
    if len(lengths) == 1 and (length := min(lengths)) > _BOX_WORDS:
        unsettled(
            f"Every row in {printable(folder)} has {length} numbers, so they may be poses, which are not "
            "read. If they are polygons, give --labels their data.yaml."
        )
    return Annotations(entries)


def read_data_yaml(path: Path, tree: FileTree, split: str | None) -> Annotations:
    data, splits = _parse(path)
    names = data.names if isinstance(data.names, dict) else dict(enumerate(data.names))
    if sorted(names) != list(range(len(names))):
        raise BinfeedError(f"The names in {printable(path)} do not count from 0 without a gap. Correct them.")
    if data.kpt_shape:
        raise BinfeedError(
            f"{printable(path)} has a kpt_shape, and poses are not read. Give labels of boxes."
        )
    # `path` is often another machine's, and the file may be kept apart from its dataset.
    root = Path(os.path.abspath(tree.root))
    bases = [path.parent / data.path, path.parent, root, *root.parents[:2]]
    pairs: list[Pair] = []
    for entry in _chosen(path, splits, split or "val"):
        if entry.lower().endswith(".txt"):
            pairs += _listed_pairs(_existing(path, entry, list(_places(entry, bases))), bases, tree)
        else:
            pairs += pair_files(tree, _label_folder(path, entry, bases), ".txt")
    require_pairs(path, tree, pairs, f", which --split chooses from {some_names(list(splits), 8)}")
    return Annotations(_read_pairs(pairs)[0], tuple(visible(names[label]) for label in sorted(names)))


def _parse(path: Path) -> tuple[_DataYaml, dict[str, list[str]]]:
    """Give the file's fields, and the folders or lists of each split."""
    import yaml

    try:
        # This loader makes no objects, and leaves the classes `no` and `010` as text.
        stored = yaml.load(read_text(path), yaml.BaseLoader)
        data = msgspec.convert(stored, _DataYaml, strict=False)
        splits = {key: [each] if isinstance(each, str) else each for key, each in stored.items() if each}
        splits = {key: each for key, each in splits.items() if SPLIT.fullmatch(key)}
        return data, msgspec.convert(splits, dict[str, list[str]])
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = printable(" ".join(str(error).split()))
        raise BinfeedError(f"{printable(path)} is not YOLO's data.yaml: {cause}. Correct it.") from error


def _chosen(path: Path, splits: dict[str, list[str]], split: str) -> list[str]:
    """Find a split by its key, or else by its folder, which is the name that an archive's --split takes."""
    keys = ("val", "valid", "validation") if split == "val" else (split,)
    by_key = [splits[key] for key in keys if key in splits]
    by_folder = [entries for entries in splits.values() if all(split in _parts(each) for each in entries)]
    if found := by_key or by_folder:
        return found[0]
    way_out = f"Give --split one of {some_names(list(splits), 8)}" if splits else "Add `val: FOLDER` to it"
    raise BinfeedError(f"{printable(path)} has no split {printable(split)}. {way_out}.")


def _parts(entry: str) -> tuple[str, ...]:
    return PurePosixPath(entry.replace("\\", "/")).parts


def _places(entry: str, bases: Sequence[Path]) -> Iterator[Path]:
    """Yield where an entry may lie: as written, then without its leading folders, but never its split's."""
    parts = _parts(entry)
    kept = 2 if len(parts) > 1 and SPLIT.fullmatch(parts[-2]) else 1
    for start in range(max(1, len(parts) - kept + 1)):
        yield from (base.joinpath(*parts[start:]) for base in bases)


def _existing(path: Path, what: str, places: Sequence[Path]) -> Path:
    if found := next(filter(os.path.exists, places), None):
        return found
    raise BinfeedError(
        f"{printable(path)} needs {printable(what)}, and there is no {printable(places[0])}. Correct it, or "
        "give --labels the folder of text files."
    )


def _label_folder(path: Path, entry: str, bases: Sequence[Path]) -> Path:
    """Find the labels of a folder of pictures: where its last `images` is `labels`, or else beside them."""
    places = [Path(os.path.abspath(place)) for place in _places(entry, bases)]
    return _existing(path, f"the labels of {entry}", [*filter(None, map(labels_twin, places)), *places])


def labels_twin(folder: Path) -> Path | None:
    """Give the path in which the last `images` is `labels`, if there is one."""
    before, found, after = f"{folder.as_posix()}/".rpartition("/images/")
    return Path(f"{before}/labels/{after}") if found else None


def _listed_pairs(path: Path, bases: Sequence[Path], tree: FileTree) -> Iterator[Pair]:
    """Yield the pairs of the pictures that a list names. One that is missing has only its listed name."""
    folders: dict[str, dict[str, str]] = defaultdict(dict)
    for _, line in read_lines(path):
        listed = visible(line).replace("\\", "/")
        before, found, rest = f"/{listed}".rpartition("/images/")
        folder, rest = (f"{before}{found}"[1:], rest) if found else posixpath.split(listed)
        folders[folder][name_of(rest)] = listed
    for folder, names in folders.items():
        pairs = pair_files(tree, _label_folder(path, folder, [path.parent, *bases]), ".txt")
        present = {pair.name: pair for pair in pairs if pair.source}
        yield from (present.get(name, Pair(listed, None, None)) for name, listed in names.items())


def _read_pairs(pairs: Sequence[Pair]) -> tuple[list[Entry], set[int]]:
    """Read each picture's file. Also gives the lengths that its sound rows have."""
    _account_for_lone_files(pairs)
    entries, lengths = [], set()
    for name, source, file in pairs:
        if source:
            rows = [(number, visible(line).split()) for number, line in read_lines(file)] if file else []
            boxes = [_box(words, f"line {number:,}") for number, words in rows]
            lengths |= {len(row[1]) for row, box in zip(rows, boxes, strict=True) if isinstance(box, Box)}
            entries.append(Entry(f"{name}.txt", source, with_boxes(_BACKGROUND, boxes)))
        elif not file:
            entries.append(Entry("the split's list", name, NO_PICTURE))
    return entries, lengths


def _account_for_lone_files(pairs: Sequence[Pair]) -> None:
    """Tell of text without a picture and of pictures without text, and doubt many of those."""
    if lone := [f"{name}.txt" for name, source, file in pairs if file and not source and name != "classes"]:
        left_out(f"Left out {counted(len(lone), 'text file')} without a picture: {some_names(lone)}.")
    if not (bare := [pair for pair in pairs if pair.source and not pair.file]):
        return
    pictures = sum(pair.source is not None for pair in pairs)
    finding = (
        f"Without a text file, {len(bare):,} of {counted(pictures, 'picture')} count as background: "
        f"{some_names([pair.source for pair in bare])}."
    )
    labelled_folders = {posixpath.dirname(pair.name) for pair in pairs if pair.file}
    if 2 * len(bare) > pictures or {posixpath.dirname(pair.name) for pair in bare} - labelled_folders:
        doubt("unlabelled-pictures", finding, "Give the pictures and the labels of one split")
    else:
        note(finding)


def _box(words: Sequence[str], place: str) -> Box | Fault:
    """Read a class, and then a centre and a size, or the points of a polygon."""
    try:
        label, values = whole_number(words[0]), list(map(float, words[1:]))
    except (ValueError, IndexError):
        label = None
    if label is None:
        shown = " ".join(words)[:60]
        return Fault(BAD_ENTRY, f"{place} is not a class's number and then numbers between spaces: {shown}")
    if len(words) < _BOX_WORDS or len(values) % 2:
        cause = (
            f"has {counted(len(words), 'number')}, so it is no box or polygon; poses and scores are not read"
        )
        return Fault(BAD_ENTRY, f"{place} {cause}")
    if beyond := [value for value in values if not abs(value) < _BEYOND_A_SHARE]:
        return Fault(
            BAD_ENTRY, f"{place} has {beyond[0]:g}, where a share of the picture belongs, from 0 to 1"
        )
    if len(words) == _BOX_WORDS:
        x, y, width, height = values
        return checked(Box(label, x - width / 2, y - height / 2, width, height), place)
    xs, ys = values[::2], values[1::2]
    return Box(label, min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))
