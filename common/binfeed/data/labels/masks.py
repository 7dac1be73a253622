"""How the values in masks become classes, by --class-map, --label-offset and --ignore-index."""

import re
from dataclasses import dataclass
from pathlib import Path

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.names import visible
from binfeed.core.sample import Mask, TargetFile
from binfeed.core.text import printable
from binfeed.data.labels.classes import read_class_map
from binfeed.data.labels.listing import BINARY, Labelling
from binfeed.data.labels.table import is_number
from binfeed.data.labels.text import read_lines

_USUAL_IGNORE_INDEX = 255
_CITYSCAPES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
_SEPARATOR = r"""["']?[\s,;:|]+["']?"""
_PAIR = re.compile(
    rf"""["']?(\d{{1,5}})(?:\.0+)?{_SEPARATOR}(-1|\d{{1,4}})(?:\.0+)?(?:{_SEPARATOR}(.*?))?["'\s,;]*""",
    re.ASCII,
)


@dataclass(frozen=True)
class MaskNumbering:
    """The fields that every `Mask` of a dataset shares, and the names of its classes, if they are known."""

    ignore: int | None
    offset: int
    classes: tuple[tuple[int, int], ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, labelling: Labelling) -> "MaskNumbering":
        offset, ignore = labelling.label_offset or 0, labelling.ignore_index
        classes, names = _class_map(labelling.class_map)
        if classes and offset:
            raise UsageError("--class-map gives each value of the masks its class. Leave --label-offset out.")
        if ignore is None and _USUAL_IGNORE_INDEX not in classes:
            ignore = _USUAL_IGNORE_INDEX
        return cls(ignore, offset, tuple(sorted(classes.items())), names)

    def mask(self, file: TargetFile) -> Mask:
        return Mask(file.name, file.checksum, file.path, self.ignore, self.offset, self.classes)


def _class_map(given: str | Path) -> tuple[dict[int, int], tuple[str, ...]]:
    """Give each value's class, if the map has any, and the classes' names."""
    if given == "auto":
        return {}, ()
    if given == "folders":
        raise UsageError("--class-map folders would have no effect, since the labels are masks.")
    if given == BINARY:
        return {0: 0, 1: 1, 255: 1}, ("background", "object")
    if isinstance(given, str):
        return {value: label for label, value in enumerate(_CITYSCAPES)}, tuple(_CITYSCAPES.values())
    lines = [] if given.suffix.lower() in (".pkl", ".json") else read_lines(given)
    rows = {number: _PAIR.fullmatch(visible(line)) for number, line in lines}
    if not any(rows.values()):
        own = read_class_map(given)
        has_pairs = any(sum(map(is_number, re.split(_SEPARATOR, line))) > 1 for _, line in lines)
        if has_pairs or own.first_id or len(own.names) < 2 or all(map(str.isdecimal, own.names)):
            raise _not_pairs(given, "neither names the classes from 0 nor gives the masks' values a class")
        return {}, own.names
    classes, names = dict[int, int](), dict[int, str]()
    for place, (number, row) in enumerate(rows.items()):
        if row is None and (place or re.search(r"\d", lines[0][1])):  # the first may be a title
            raise _not_pairs(given, f"has no two numbers in line {number:,}")
        if row and classes.setdefault(int(row[1]), label := int(row[2])) != label:
            raise _not_pairs(given, f"gives the value {row[1]} two classes")
        if row and row[3] and label not in (-1, _USUAL_IGNORE_INDEX):
            names.setdefault(label, row[3])
    classes = {value: -1 if label == _USUAL_IGNORE_INDEX else label for value, label in classes.items()}
    return classes, tuple(names.get(label, str(label)) for label in range(max(names, default=-1) + 1))


def _not_pairs(path: Path, fault: str) -> BinfeedError:
    return BinfeedError(
        f"{printable(path)} {fault}. Write a line for each value in the masks, with its class and any name, "
        "as in 7,0,road."
    )
