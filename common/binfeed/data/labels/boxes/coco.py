"""Reads COCO's JSON. Its categories are numbered from 0 by rising id."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from binfeed.core.boxes import Box, Objects
from binfeed.core.doubts import left_out
from binfeed.core.errors import BinfeedError
from binfeed.core.names import visible
from binfeed.core.text import counted, printable, some_names
from binfeed.data.labels.boxes.annotations import Annotations, Entry, checked, stated_size, with_boxes
from binfeed.data.labels.dataset import BAD_ENTRY, OUT_OF_RANGE, Fault
from binfeed.data.labels.text import read_text
from binfeed.data.labels.tree import FileTree


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str
    height: float | None = None
    width: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None


class _Category(msgspec.Struct, gc=False):
    id: int
    name: str | int


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(path: Path, _tree: FileTree, _split: str | None) -> Annotations:
    file = _parse(path)
    _require_unique(path, "images", (image.id for image in file.images))
    _require_unique(path, "categories", (category.id for category in file.categories))
    categories = sorted(file.categories, key=lambda category: category.id)
    labels = {category.id: label for label, category in enumerate(categories)}
    boxes: dict[str, list[Box | Fault]] = {}  # by the id as text, since some tools quote it in one place
    for index, annotation in enumerate(file.annotations):
        box = _box(annotation, labels, f"annotations[{index}]")
        boxes.setdefault(str(annotation.image_id), []).append(box)
    entries = []
    for image in file.images:
        picture = Objects((), stated_size(image.height, image.width), image.id)
        objects = with_boxes(picture, boxes.pop(str(image.id), []))
        entries.append(Entry(f"image {image.id}", image.file_name, objects))
    if boxes:
        ids = counted(len(boxes), "image id")
        left_out(f"Left out the boxes of {ids} that the labels give no file: {some_names(list(boxes))}.")
    return Annotations(entries, tuple(visible(str(each.name)) for each in categories), tuple(labels))


def _parse(path: Path) -> _File:
    """Parse the file without building its segmentations, which are most of it."""
    text = read_text(path)
    try:
        try:
            return msgspec.json.decode(text, type=_File, strict=False)
        except msgspec.DecodeError:  # Python's parser takes the NaN that it writes, and names a fault's line
            return msgspec.convert(json.loads(text), _File, strict=False)
    except (ValueError, RecursionError) as error:
        raise BinfeedError(
            f"{printable(path)} is not COCO's JSON: {printable(error)}. Give a file with images, annotations "
            "and categories, such as instances_val2017.json, or a list of classes as CSV or JSON Lines."
        ) from error


def _require_unique(path: Path, things: str, ids: Iterable[int | str]) -> None:
    if repeated := [each for each, count in Counter(map(str, ids)).items() if count > 1]:
        raise BinfeedError(
            f"{printable(path)} has several {things} with one id: {some_names(repeated)}. Give each its own."
        )


def _box(annotation: _Annotation, labels: Mapping[int, int], place: str) -> Box | Fault:
    if (label := labels.get(annotation.category_id)) is None:
        return Fault(OUT_OF_RANGE, f"{place} has the category_id {annotation.category_id}, of no category")
    match annotation.bbox:
        case (float(left), float(top), float(width), float(height)):
            box = Box(label, left, top, width, height, annotation.area, bool(annotation.iscrowd))
            return checked(box, place)
    return Fault(BAD_ENTRY, f"{place} has no bbox of four numbers")
