"""Tells of the boxes that lie by a dataset which was given without --labels."""

import os
from contextlib import suppress
from pathlib import Path

from binfeed.core.doubts import unsettled
from binfeed.core.progress import note
from binfeed.core.text import printable, shell_word, some_names
from binfeed.data.labels.boxes.yolo import labels_twin
from binfeed.data.labels.folders import class_folders
from binfeed.data.labels.tree import FileTree

_FILES = ("data.yaml", "instances_*.json", "*.coco.json", "annotations/instances_*.json")
_PICTURE_FOLDERS = {"images", "jpegimages"}
_LABEL_FOLDERS = ("mask", "label", "annotation", "segmentation")


def point_to_boxes(tree: FileTree, *, may_be_classes: bool) -> None:
    """Name such labels in a note. Unless they `may_be_classes`, refuse folders like images and masks."""
    folders = [] if tree.in_shards else class_folders(file.source for file in tree.files)
    labels = None
    with suppress(OSError):  # the folders around the dataset may be another user's
        labels = None if tree.archive else _nearby_labels(tree.root, is_flat=not folders)
    if labels:
        note(f"{printable(tree.root)} seems to have boxes. To read them, pass --labels {shell_word(labels)}")
    names = [name.lower() for name in folders]
    has_labels = labels or any(name.startswith(_LABEL_FOLDERS) for name in names)
    if has_labels and len(names) > 1 and _PICTURE_FOLDERS.intersection(names) and not may_be_classes:
        unsettled(
            f"The folders of {printable(tree.root)} seem to be no classes: {some_names(folders)}. Give its "
            "boxes or masks as --labels, or only the folder of pictures. If they are, pass --class-map "
            "folders."
        )


def _nearby_labels(root: Path, *, is_flat: bool) -> Path | None:
    """Look in the root and, if it is a plain folder of pictures, around it."""
    whole = Path(os.path.abspath(root))
    twin = labels_twin(whole if is_flat else whole / "images")
    places = [whole, whole.parent] if is_flat else [whole]
    if twin and is_flat and os.path.isdir(twin):
        places += whole.parents[1:2]
    found = [path for place in places for name in _FILES for path in sorted(place.glob(name))]
    found.sort(key=lambda path: path.suffix == ".json" and whole.name not in path.name)  # this split's first
    if twin and os.path.isdir(twin) and (is_flat or os.path.isdir(whole / "images")):
        found.append(twin)
    found += (place / "Annotations" for place in places if os.path.isdir(place / "JPEGImages"))
    labels = next(filter(os.path.exists, found), None)
    return labels if labels is None or root.is_absolute() else Path(os.path.relpath(labels))
