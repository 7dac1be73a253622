"""Reads a folder of VOC's XML. A file labels the picture of its own name, whatever its <filename> says."""

from pathlib import Path
from xml.etree import ElementTree

from binfeed.core.boxes import Box, Objects
from binfeed.core.names import decode, visible
from binfeed.data.labels.boxes.annotations import (
    NO_PICTURE,
    Annotations,
    Entry,
    checked,
    stated_size,
    with_boxes,
)
from binfeed.data.labels.dataset import BAD_ENTRY, Fault
from binfeed.data.labels.pairing import in_split, pair_files, require_pairs
from binfeed.data.labels.text import read_list_bytes
from binfeed.data.labels.tree import FileTree

IMAGE_SETS = "../ImageSets/Main"
"""Where the list of each split lies, from the folder of XML."""

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def read_voc(folder: Path, tree: FileTree, split: str | None) -> Annotations:
    require_pairs(folder, tree, pairs := pair_files(tree, folder, ".xml"))
    chosen = in_split(folder / IMAGE_SETS, pairs, split)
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
