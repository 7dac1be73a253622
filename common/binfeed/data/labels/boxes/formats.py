"""The table of the formats of boxes, and the numbering of their classes by --class-map and --label-offset."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from binfeed.core.boxes import Objects
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.names import decode_text
from binfeed.core.progress import silence
from binfeed.core.text import printable
from binfeed.data.labels.boxes.annotations import Annotations, with_boxes
from binfeed.data.labels.boxes.coco import read_coco
from binfeed.data.labels.boxes.voc import IMAGE_SETS, read_voc
from binfeed.data.labels.boxes.yolo import read_data_yaml, read_yolo_folder
from binfeed.data.labels.classes import Classes, Numbering
from binfeed.data.labels.dataset import MAX_CLASSES, Fault, LabelRange
from binfeed.data.labels.index import by_own_classes, sorted_classes
from binfeed.data.labels.listing import Labelling
from binfeed.data.labels.tree import IMAGE_SUFFIXES, FileTree, walk_files

Reader = Callable[[Path, FileTree, str | None], Annotations]
"""Reads the labels at a path, for a tree of pictures and --split."""

FILE_FORMATS: dict[str, Reader] = {".json": read_coco, ".yaml": read_data_yaml, ".yml": read_data_yaml}
FOLDER_FORMATS: dict[str, Reader] = {".txt": read_yolo_folder, ".xml": read_voc}
"""A folder has a file for each picture, and its commonest suffix decides."""

_GLANCE_BYTES = 1 << 16


def reader_for(labels: Path) -> Reader | None:
    """Give the reader of what --labels names, or None for a list or a folder of pictures."""
    if os.path.isdir(labels):
        with silence():  # the reader lists it again
            files = walk_files(labels, (*FOLDER_FORMATS, *IMAGE_SUFFIXES)).files
        names = [posixpath.splitext(posixpath.basename(file.source)) for file in files]
        texts = [(stem, suffix.lower()) for stem, suffix in names if suffix.lower() in FOLDER_FORMATS]
        pictures = {stem for stem, suffix in names if suffix.lower() not in FOLDER_FORMATS}
        if len(pictures) > len(texts) and pictures.isdisjoint(stem for stem, _ in texts):
            return None
        for suffix, _ in Counter(suffix for _, suffix in texts).most_common(1):
            return FOLDER_FORMATS[suffix]
        raise BinfeedError(
            f"The folder {printable(labels)} has neither YOLO's .txt files nor VOC's .xml files, and no "
            "masks or pictures. Give --labels a folder of those, or a file: a list, COCO's JSON or YOLO's "
            "data.yaml."
        )
    reader = FILE_FORMATS.get(labels.suffix.lower())
    return None if reader is read_coco and _is_json_lines(labels) else reader


def _is_json_lines(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:  # the reader reports an error
        return re.search(r"\}\s*\n\s*\{", decode_text(file.read(_GLANCE_BYTES))) is not None
    return False


def names_splits(labels: Path) -> bool:
    """Whether these labels say which pictures are in each split, so that --split is theirs."""
    read = reader_for(labels)
    return read is read_data_yaml or (read is read_voc and os.path.isdir(labels / IMAGE_SETS))


def read_boxes(read: Reader, tree: FileTree, labelling: Labelling, split: str | None) -> Annotations:
    """Read --labels, and number the classes. A run finds them among a model's, so those do not count here."""
    path = labelling.labels
    assert path is not None
    labelling.refuse_columns(f"{printable(path)} holds boxes")
    if labelling.class_map == "folders":
        raise UsageError(f"--class-map folders would have no effect, since {printable(path)} holds boxes.")
    numbering = Numbering.of(labelling)
    found = read(path, tree, split)
    pictures = [entry.objects for entry in found.entries if isinstance(entry.objects, Objects)]
    used = {box.label for picture in pictures for box in picture.boxes}
    if not used and len(pictures) == len(found.entries):
        raise BinfeedError(
            f"{printable(path)} has no boxes for these pictures. Give other --labels, or none."
        )
    names, labels = _numbers(path, found, used, numbering)

    def renumbered(objects: Objects | Fault) -> Objects | Fault:
        if isinstance(objects, Fault) or all(labels[box.label] == box.label for box in objects.boxes):
            return objects
        pairs = ((box, labels[box.label]) for box in objects.boxes)
        return with_boxes(objects, [n if isinstance(n, Fault) else box._replace(label=n) for box, n in pairs])

    # Of categories that become one class, one in use gives the id. A class of none gets an id that is free.
    in_use_last = sorted(enumerate(found.class_ids), key=lambda pair: pair[0] in used)
    ids, free = {labels[old]: each for old, each in in_use_last}, count(max(found.class_ids, default=0) + 1)
    return Annotations(
        [entry._replace(objects=renumbered(entry.objects)) for entry in found.entries],
        names,
        tuple(ids[label] if label in ids else next(free) for label in range(len(names))) if ids else (),
    )


def _numbers(
    path: Path, found: Annotations, used: set[int], numbering: Numbering
) -> tuple[tuple[str, ...], Mapping[int, int | Fault]]:
    """Give the names of the classes, and the label for each of the reader's, as for a list of classes."""
    own, class_map, offset = found.class_names, numbering.class_map, numbering.offset
    if not own:
        names: tuple[str, ...] = ()
        if isinstance(class_map, Classes):
            names = class_map.shifted_names(min(offset, 0) if class_map.has_background else max(offset, 0))
        return names, {old: LabelRange(len(names) or MAX_CLASSES).check(old, offset) for old in used}
    if numbering.is_auto:
        class_map = sorted_classes(path, own, found.is_unicode) if found.is_sorted else Classes(own)
    olds = list({*used, *range(len(own))})
    names, labels = by_own_classes(path, list(map(str, olds)), own, replace(numbering, class_map=class_map))
    return names, dict(zip(olds, labels, strict=True))
