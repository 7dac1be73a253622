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
_ROLES = {"count": "num|count|valid", "scores": "score|conf", "classes": "class|label|categ"}
_TENSORFLOW = re.compile("detection_boxes|TFLite_Detection_PostProcess|StatefulPartitionedCall")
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
        is_likely: Whether the outputs look like this layout's, and do not merely fit it.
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
    is_likely: bool = True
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
                is_likely=any(fits_grid),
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
        # As in YOLOX's own code, a box gets its best class alone.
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


def _transformer(
    outputs: Outputs, names: Sequence[str], read: Callable[..., Candidates], extra: int
) -> Layout:
    """Read a row for each query, whose logits are for the classes and for `extra` more."""
    logits, boxes = (outputs[name] for name in names)
    return Layout(
        outputs=names,
        read=read,
        box_format=_SHARES,
        class_count=logits.shape[1] - extra,
        is_likely=_are_shares(boxes) and not _are_probabilities(logits),
        most_boxes=len(logits),
    )


def _are_shares(boxes: Array) -> bool:
    return bool((np.abs(boxes) < _LARGEST_SHARE).all())


def _are_probabilities(scores: Array) -> bool:
    """Whether an export has applied the softmax or the sigmoid itself."""
    return bool(((scores >= 0) & (scores <= 1)).all())


def _detr(outputs: Outputs, size: Size) -> Layout | None:
    def read(logits: Array, boxes: Array) -> Candidates:
        scores = (logits if _are_probabilities(logits) else softmax(logits))[:, :-1]  # the last is no object
        return Candidates(boxes, scores.max(axis=1), scores.argmax(axis=1))

    if (names := _queries(outputs)) is None or outputs[names[0]].shape[1] < 2:
        return None
    return _transformer(outputs, names, read, 1)


def _rt_detr(outputs: Outputs, size: Size) -> Layout | None:
    def read(logits: Array, boxes: Array) -> Candidates:
        sigmoids = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        return Candidates(boxes, logits if _are_probabilities(logits) else sigmoids)

    if names := _queries(outputs):
        return _transformer(outputs, names, read, 0)
    if (layout := _end2end(outputs, size)) is None:  # as Ultralytics exports it
        return None
    is_likely = _are_shares(outputs[layout.outputs[0]][:, :4])
    return replace(layout, box_format=_SHARES, is_likely=is_likely, clips=False)


def _boxes(outputs: Outputs, size: Size) -> Layout | None:
    """Read separate outputs for the boxes, their scores, their classes and their count."""
    for name, table in _tables(outputs).items():
        if table.shape[1] in (4, 5) and (roles := _roles(outputs, name)):
            layout = Layout(
                outputs=list(roles.values()), read=partial(_read_roles, list(roles)), is_final=True
            )
            counts_in_floats = "count" in roles and outputs[roles["count"]].dtype.kind == "f"
            if not (counts_in_floats and _TENSORFLOW.match(name) and _are_shares(table)):
                return layout
            numbering = "from-1" if name.startswith("detection_") else "from-0"  # as in TFLite
            return replace(layout, box_format=BoxFormat("yxyx", "normalized"), numbering=numbering)
    return _before_nms(outputs)


def _before_nms(outputs: Outputs) -> Layout | None:
    """Read every anchor's box, and apart from those its score for each class."""
    for are_transposed in (False, True):
        tables = {name: table.T if are_transposed else table for name, table in _tables(outputs).items()}
        if names := _queries(tables):
            return Layout(
                outputs=names,
                read=partial(_read_anchors, are_transposed=are_transposed),
                class_count=tables[names[0]].shape[1],
                is_likely=_are_probabilities(tables[names[0]]),
                score_threshold=0.001,
                nms_iou=0.7,
                clips=True,
            )
    return None


def _read_anchors(scores: Array, boxes: Array, *, are_transposed: bool) -> Candidates:
    return Candidates(boxes.T, scores.T) if are_transposed else Candidates(boxes, scores)


def _roles(outputs: Outputs, boxes: str) -> dict[str, str] | None:
    """Find the outputs that go with `boxes`: by their names, and else by their sizes and types.

    TFLite's scores and classes have neither to tell them apart, and get the roles `either` and `or`.
    """
    length, width = outputs[boxes].shape
    roles = {"boxes": boxes}

    def free(size: int) -> list[str]:
        others = (
            name
            for name, each in outputs.items()
            if each.size == size and each.shape[-1:] in ((), (size,), (1,))
        )
        return [name for name in others if name not in roles.values()]

    for role, pattern in _ROLES.items():
        named = [name for name in free(1 if role == "count" else length) if re.search(pattern, name.lower())]
        if len(named) == 1:
            roles[role] = named[0]
    if length != 1 and len(single := free(1)) == 1:
        roles.setdefault("count", single[0])
    wanted = [role for role in ("scores", "classes") if role not in roles and (role, width) != ("scores", 5)]
    unnamed = sorted(free(length), key=lambda name: outputs[name].dtype.kind != "f")
    if wanted and len(unnamed) > len(wanted):
        return None
    if len(wanted) == len(unnamed) == 2 and outputs[unnamed[1]].dtype.kind == "f":
        wanted = ["either", "or"]
    roles |= zip(wanted, unnamed, strict=False)
    return roles if width == 5 or roles.keys() & {"scores", "either"} else None


def _read_roles(roles: Sequence[str], *arrays: Array) -> Candidates:
    parts = dict(zip(roles, arrays, strict=True))
    valid = slice(max(0, int(parts.pop("count").item())) if "count" in parts else None)
    rows = parts.pop("boxes")[valid]
    parts = {role: each.reshape(-1)[valid] for role, each in parts.items()}
    if "either" in parts:  # the scores are those with fractions, and else the smaller
        both = parts["either"], parts["or"]
        parts["scores"], parts["classes"] = sorted(
            both, key=lambda each: (not (each % 1).any(), each.max(initial=0))
        )
    scores = parts["scores"] if "scores" in parts else rows[:, 4]  # as mmdeploy has them
    return Candidates(rows[:, :4], scores, parts.get("classes", np.zeros(len(rows))))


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
