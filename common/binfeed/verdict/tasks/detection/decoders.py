"""The layouts of detectors' outputs, by the names that --decoder takes.

Each function takes one picture's outputs and the tensor's height and width. It gives the `Layout` that reads
them, or None if they have other shapes.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.arrays import softmax
from binfeed.core.errors import BinfeedError, library_fault
from binfeed.core.text import tensor_type
from binfeed.core.user_code import import_user_code
from binfeed.verdict.tasks.detection.boxes import BoxFormat

Array = NDArray[Any]
Outputs = Mapping[str, Array]
Size = tuple[int, int]

_CORNERS = BoxFormat("xyxy", "pixels")
_SHARES = BoxFormat("cxcywh", "normalized")
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_LARGEST_EXPONENT = 20
_LARGEST_SHARE = 2  # no box in pixels is so small, and none in shares so large


class Candidates(NamedTuple):
    """One picture's boxes [K, 4], with scores [K] and `classes` [K], or else scores [K, classes]."""

    boxes: Array
    scores: Array
    classes: Array | None = None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How to read a detector. The defaults for NMS are those of its own library's validation.

    Attributes:
        outputs: The names of those that `read` takes, in its order.
        class_count: How many classes it scores, if the shapes tell.
        numbering: How it numbers them, unless anything else tells.
        is_final: Whether the model has chosen its boxes, so that a row's place means nothing.
        most_boxes: How many a picture may keep.
        clips: Whether boxes are cut off at the picture's edges.
        has_one_scale: Whether its library undoes a letterbox by one factor, and not by each side's.
    """

    outputs: Sequence[str]
    read: Callable[..., Candidates]
    box_format: BoxFormat = _CORNERS
    class_count: int | None = None
    numbering: str = "from-0"
    is_final: bool = False
    score_threshold: float = 0.0
    nms_iou: float | None = None
    most_boxes: int = 300
    clips: bool = False
    has_one_scale: bool = False


def _tables(outputs: Outputs) -> dict[str, Array]:
    return {name: each for name, each in outputs.items() if each.ndim == 2 and each.dtype.kind == "f"}


def _cells(size: Size, strides: Sequence[int]) -> Array:
    """Give [cells, x y stride] of a head's grids."""
    grids = []
    for stride in strides:
        y, x = np.mgrid[: size[0] // stride, : size[1] // stride].reshape(2, -1)
        grids.append(np.column_stack([x, y, np.full(len(x), stride)]))
    return np.concatenate(grids)


def _yolo(outputs: Outputs, size: Size, *, anchors_first: bool, has_objectness: bool) -> Layout | None:
    """Read a table with a row for each anchor. Converters often transpose it, which the grid's size shows."""
    grid_sizes = {len(_cells(size, strides)) * anchors for strides in _STRIDES for anchors in (1, 3)}
    first_class = 5 if has_objectness else 4
    for name, table in _tables(outputs).items():
        fits_grid = [side in grid_sizes for side in table.shape]
        is_transposed = fits_grid[1] if sum(fits_grid) == 1 else not anchors_first
        if (width := table.shape[0] if is_transposed else table.shape[1]) > first_class:
            return Layout(
                outputs=[name],
                read=partial(_read_yolo, is_transposed=is_transposed, has_objectness=has_objectness),
                box_format=BoxFormat("cxcywh", "pixels"),
                class_count=width - first_class,
                score_threshold=0.001,
                nms_iou=0.6 if has_objectness else 0.7,
                clips=True,
            )
    return None


def _read_yolo(table: Array, *, is_transposed: bool, has_objectness: bool) -> Candidates:
    rows = table.T if is_transposed else table
    return Candidates(rows[:, :4], rows[:, 5:] * rows[:, 4:5] if has_objectness else rows[:, 4:])


def _yolox(outputs: Outputs, size: Size) -> Layout | None:
    def read(cells: Array, table: Array) -> Candidates:
        centres, sides = table[:, :2] + cells[:, :2], np.exp(np.minimum(table[:, 2:4], _LARGEST_EXPONENT))
        boxes, classes = np.hstack([centres, sides]) * cells[:, 2:], table[:, 5:]
        return Candidates(boxes, table[:, 4] * classes.max(axis=1), classes.argmax(axis=1))

    for name, table in _tables(outputs).items():
        for cells in (_cells(size, strides) for strides in _STRIDES):
            if len(table) == len(cells) and table.shape[1] > 5:
                return Layout(
                    outputs=[name],
                    read=partial(read, cells),
                    box_format=BoxFormat("cxcywh", "pixels"),
                    class_count=table.shape[1] - 5,
                    score_threshold=0.001,
                    nms_iou=0.65,
                    clips=True,
                    has_one_scale=True,
                )
    return None


def _end2end(outputs: Outputs, size: Size) -> Layout | None:
    for name, table in _tables(outputs).items():
        if table.shape[1] == 6:
            return Layout(outputs=[name], read=_read_rows, is_final=True, clips=True)
    return None


def _read_rows(table: Array) -> Candidates:
    return Candidates(table[:, :4], table[:, 4], table[:, 5])


def _queries(outputs: Outputs) -> list[str] | None:
    """Find a transformer's logits and its boxes. Four logits look like boxes, so names come before order."""
    tables = _tables(outputs)
    four_wide = [name for name in reversed(tables) if tables[name].shape[1] == 4]
    for boxes in sorted(four_wide, key=lambda name: "box" not in name.lower()):
        for logits in tables:
            if logits != boxes and len(tables[logits]) == len(tables[boxes]):
                return [logits, boxes]
    return None


def _detr(outputs: Outputs, size: Size) -> Layout | None:
    def read(logits: Array, boxes: Array) -> Candidates:
        scores = softmax(logits)[:, :-1]  # the last stands for no object
        return Candidates(boxes, scores.max(axis=1), scores.argmax(axis=1))

    if (names := _queries(outputs)) is None or (class_count := outputs[names[0]].shape[1] - 1) < 1:
        return None
    queries = len(outputs[names[0]])
    return Layout(outputs=names, read=read, box_format=_SHARES, class_count=class_count, most_boxes=queries)


def _rt_detr(outputs: Outputs, size: Size) -> Layout | None:
    def read(logits: Array, boxes: Array) -> Candidates:
        return Candidates(boxes, np.exp(-np.logaddexp(0, -logits.astype(np.float64))))  # a sigmoid

    if (names := _queries(outputs)) is None:
        in_one_table = _end2end(outputs, size)  # as Ultralytics exports it
        return in_one_table and replace(in_one_table, box_format=_SHARES, clips=False)
    queries, class_count = outputs[names[0]].shape
    return Layout(outputs=names, read=read, box_format=_SHARES, class_count=class_count, most_boxes=queries)


def _boxes(outputs: Outputs, size: Size) -> Layout | None:
    """Read separate outputs for the boxes, their scores, their classes and their count."""
    for boxes, table in _tables(outputs).items():
        if table.shape[1] in (4, 5) and (roles := _roles(outputs, boxes)):
            break
    else:
        return None

    def read(*arrays: Array) -> Candidates:
        parts = dict(zip(roles, arrays, strict=True))
        rows = parts["boxes"]
        scores = parts["scores"].reshape(-1) if "scores" in parts else rows[:, 4]
        classes = parts["classes"].reshape(-1) if "classes" in parts else np.zeros(len(rows))
        valid = slice(max(0, int(parts["count"].item())) if "count" in parts else None)
        return Candidates(rows[valid, :4], scores[valid], classes[valid])

    layout = Layout(outputs=list(roles.values()), read=read, is_final=True)
    counts_in_floats = "count" in roles and outputs[roles["count"]].dtype.kind == "f"
    if counts_in_floats and (np.abs(table) < _LARGEST_SHARE).all():  # TensorFlow's, and no other
        numbering = "from-1" if roles.get("classes", "").startswith("detection_classes") else "from-0"
        return replace(layout, box_format=BoxFormat("yxyx", "normalized"), numbering=numbering)
    return layout


def _roles(outputs: Outputs, boxes: str) -> dict[str, str] | None:
    """Find the outputs that go with `boxes`: by their names, and else by their sizes and values."""
    length, width = outputs[boxes].shape
    others = {name: each for name, each in outputs.items() if name != boxes and each.size in (1, length)}
    roles = {"boxes": boxes}

    def is_whole(values: Array) -> bool:
        return values.dtype.kind != "f" or bool((values % 1 == 0).all())

    signs: dict[str, tuple[str, int, Callable[[Array], bool]]] = {
        "count": ("num|count|valid", 1, is_whole),
        "scores": ("score|conf", length, lambda values: not is_whole(values)),
        "classes": ("class|label|categ", length, is_whole),
    }
    if width == 5:  # as mmdeploy's, with the score last
        del signs["scores"]
    for by_name in (True, False):
        for role, (pattern, size, may_be) in signs.items():
            free = [name for name in others if name not in roles.values() and others[name].size == size]
            fitting = [
                name
                for name in free
                if (re.search(pattern, name.lower()) if by_name else may_be(others[name]))
            ]
            if role not in roles and len(fitting) == 1:
                roles[role] = fitting[0]
    # A picture without detections has only zeros, which may be either.
    unclear = [name for name in others if name not in roles.values() and others[name].size == length]
    if "scores" in signs and "scores" not in roles:
        floats = [name for name in unclear if others[name].dtype.kind == "f"]
        if len(floats) != 1:
            return None
        roles["scores"] = floats[0]
        unclear.remove(floats[0])
    if "classes" not in roles and len(unclear) == 1:
        roles["classes"] = unclear.pop()
    return None if unclear and "classes" not in roles else roles


def own_layout(name: str, outputs: Outputs) -> Layout:
    """Read by a user's function FILE.py:NAME, from one picture's outputs to [boxes, corners score class]."""
    place, _, attribute = name.rpartition(":")
    if not callable(function := getattr(import_user_code(place), attribute, None)):
        raise BinfeedError(f"{place} has no function {attribute}. Name one that it has.")
    way_out = "Have it take a dict of one picture's outputs, and return rows of x1, y1, x2, y2, score, class."

    def read(*arrays: Array) -> Candidates:
        try:
            rows = np.asarray(function(dict(zip(outputs, map(np.array, arrays), strict=True))), np.float64)
        except (Exception, SystemExit) as error:  # the code is the user's own
            raise BinfeedError(f"The decoder {name} fails: {library_fault(error)}. {way_out}") from error
        if rows.size and rows.shape[1:] != (6,):
            raise BinfeedError(f"The decoder {name} returned {tensor_type('', rows.shape)}. {way_out}")
        return _read_rows(rows.reshape(-1, 6))

    return Layout(outputs=list(outputs), read=read, is_final=True)


LAYOUTS: dict[str, Callable[[Outputs, Size], Layout | None]] = {
    "yolov5": partial(_yolo, anchors_first=True, has_objectness=True),
    "yolov8": partial(_yolo, anchors_first=False, has_objectness=False),
    "yolox": _yolox,
    "end2end": _end2end,
    "detr": _detr,
    "rt-detr": _rt_detr,
    "boxes": _boxes,
}
