"""Reads a folder of VOC's XML. A file labels the picture of its own name, whatever its <filename> says."""

import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from binfeed.core.boxes import Box, Objects
from binfeed.core.doubts import doubt
from binfeed.core.errors import BinfeedError
from binfeed.core.names import decode, visible
from binfeed.core.text import printable, some_names
from binfeed.data.labels.boxes.annotations import (
    NO_PICTURE,
    Annotations,
    Entry,
    checked,
    stated_size,
    with_boxes,
)
from binfeed.data.labels.dataset import BAD_ENTRY, Fault
from binfeed.data.labels.pairing import Pair, name_of, pair_files, require_pairs
from binfeed.data.labels.text import read_lines, read_list_bytes
from binfeed.data.labels.tree import FileTree

IMAGE_SETS = "../ImageSets/Main"
"""Where the list of each split lies, from the folder of XML."""

_SPLITS = ("val", "test", "train", "trainval")
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def read_voc(folder: Path, tree: FileTree, split: str | None) -> Annotations:
    require_pairs(folder, tree, pairs := pair_files(tree, folder, ".xml"))
    chosen = _in_split(folder, pairs, split)
    # Every split's names count, so that one which lacks a class shifts no label.
    labels: dict[str, int] = {}
    pictures, is_unicode = {}, True
    for name, _, file in pairs:
        if file:
            text, guess = decode(read_list_bytes(file))
            pictures[name] = _objects(text, labels)
            is_unicode &= guess is None
    unlabelled = Fault(BAD_ENTRY, f"does not exist, though {split}.txt names it")
    entries = [
        Entry(
            f"{name}.xml", source or f"{name}.jpg", pictures.get(name, unlabelled) if source else NO_PICTURE
        )
        for name, source, _ in chosen
    ]
    return Annotations(entries, tuple(labels), is_sorted=True, is_unicode=is_unicode)


def _in_split(folder: Path, pairs: Sequence[Pair], split: str | None) -> list[Pair]:
    """Choose the pairs that the split's list names, or else all that have a file."""
    lists = folder / IMAGE_SETS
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


def _objects(text: str, labels: dict[str, int]) -> Objects | Fault:
    """Read one file. `labels` numbers the names of classes as they come."""
    try:
        root = ElementTree.fromstring(text.strip())
        size = stated_size(*(float(_text(root, f"size/{{*}}{side}") or 0) for side in ("height", "width")))
    except (ElementTree.ParseError, ValueError) as error:
        return Fault(BAD_ENTRY, f"cannot be read: {error}")
    if (tag := root.tag.rpartition("}")[2]).lower() != "annotation":
        return Fault(BAD_ENTRY, f"is not VOC's XML: it begins with <{tag}>, not <annotation>")
    objects = enumerate(root.iterfind("{*}object"), 1)
    return with_boxes(Objects((), size), [_box(each, labels, f"object {n}") for n, each in objects])


def _text(element: ElementTree.Element, path: str) -> str:
    return visible(element.findtext(f"{{*}}{path}", ""))


def _box(element: ElementTree.Element, labels: dict[str, int], place: str) -> Box | Fault:
    """Read an object's own box, and not those of its parts. Its corners are inclusive, and count from 1."""
    name, difficult = _text(element, "name"), _FLAGS.get(_text(element, "difficult").lower())
    if not name or difficult is None:
        return Fault(BAD_ENTRY, f"{place} has {'a <difficult> other than 0 or 1' if name else 'no <name>'}")
    label = labels.setdefault(name, len(labels))
    corners = [_text(element, f"bndbox/{{*}}{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    try:
        left, top, right, bottom = map(float, corners)
    except ValueError:
        return Fault(BAD_ENTRY, f"{place} has no <bndbox> of four numbers, but {corners}")
    return checked(Box(label, left - 1, top - 1, right - left + 1, bottom - top + 1, crowd=difficult), place)
