"""What one file of CIFAR, or of a subset of it, holds."""

import io
import json
import pickle
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BrokenSampleError
from binfeed.core.text import counted
from binfeed.core.unpickling import (
    PickledArray,
    TruncatedPickleError,
    UnreadablePickleError,
    as_text,
    load_plain_data,
)
from binfeed.images.cifar.archive import Member
from binfeed.images.cifar.choice import LabelKind, Split

SIDE = 32
IMAGE_BYTES = 3 * SIDE * SIDE


class Rows(NamedTuple):
    """`images` are [rows, 3072]: the planes R, G and B. `kind` is None for CIFAR-10's only labels."""

    images: NDArray[np.uint8]
    labels: list[int]
    kind: LabelKind | None


def read_rows(member: Member, wanted: LabelKind) -> Rows:
    if member.name.endswith(".bin"):
        rows = _binary_rows(member, wanted)
    elif isinstance(loaded := _unpickled(member), PickledArray):
        rows = _subset_rows(loaded, member.size)
    else:
        rows = _dict_rows(_by_text_keys(loaded), wanted)
    if len(rows.images) != len(rows.labels):
        counts = f"{counted(len(rows.images), 'row')} and {counted(len(rows.labels), 'label')}"
        raise _damaged(f"it has {counts}")
    if not rows.labels:
        raise BrokenSampleError("truncated", "it has no images")
    return rows


def read_class_names(member: Member, kind: LabelKind | None) -> tuple[str, ...]:
    if member.name.endswith(".txt"):
        with member.open() as file:
            names = [line.strip() for line in file.read().decode("utf-8-sig", "replace").splitlines()]
        names = list(filter(None, names))
    else:
        stored = _by_text_keys(_unpickled(member)).get(f"{kind}_label_names" if kind else "label_names")
        names = list(map(as_text, _items(stored)))
    if not names or not all(names):
        raise _damaged("it has no list of class names")
    return tuple(names)


def _damaged(reason: str) -> BrokenSampleError:
    return BrokenSampleError("damaged", reason)


def _unpickled(member: Member) -> object:
    with member.open() as file:
        try:
            return load_plain_data(file, member.size, arrays=True)
        except UnreadablePickleError as error:
            kind = "truncated" if isinstance(error, TruncatedPickleError) else "unreadable"
            raise BrokenSampleError(kind, str(error)) from error


def _by_text_keys(loaded: object) -> dict[str, object]:
    if not isinstance(loaded, dict):
        raise _damaged("it holds neither CIFAR's mapping nor a subset's array")
    return {as_text(key): value for key, value in loaded.items()}


def _binary_rows(member: Member, wanted: LabelKind) -> Rows:
    label_bytes = 1 if "batch" in member.stem else 2
    with member.open() as file:
        data = np.frombuffer(file.read(), np.uint8)
    if len(data) % (width := label_bytes + IMAGE_BYTES):
        raise BrokenSampleError(
            "truncated", f"it is truncated: {len(data):,} bytes are no whole number of {width:,}-byte records"
        )
    records = data.reshape(-1, width)
    labels = records[:, 0 if wanted == "coarse" else label_bytes - 1].tolist()
    return Rows(records[:, label_bytes:], labels, wanted if label_bytes == 2 else None)


def _dict_rows(stored: dict[str, object], wanted: LabelKind) -> Rows:
    key = f"{wanted}_labels" if stored.keys() & {"fine_labels", "coarse_labels"} else "labels"
    if lacking := [name for name in ("data", key) if name not in stored]:
        raise _damaged(f"it has no {' and no '.join(map(repr, lacking))}")
    return Rows(_pixels(stored["data"], 2), _labels(_items(stored[key])), None if key == "labels" else wanted)


def _subset_rows(array: PickledArray, file_bytes: int) -> Rows:
    if not isinstance(array.values, list) or array.shape[1:] != (2,):
        raise _damaged(f"its array has the shape {array.shape}, not rows of an image and a label")
    images = array.values[::2]
    if len(images) * IMAGE_BYTES > file_bytes:  # one image, named over and over
        raise _damaged(f"it claims {len(images):,} images, more than {file_bytes:,} bytes can hold")
    stacked = np.array([_pixels(image, 1) for image in images], np.uint8)
    return Rows(stacked, _labels(array.values[1::2]), None)


def _pixels(stored: object, dimensions: int) -> NDArray[np.uint8]:
    values = stored.values if isinstance(stored, PickledArray) else None
    if not isinstance(values, np.ndarray):
        raise _damaged("its images are not an array of uint8")
    if values.dtype != np.uint8 or values.ndim != dimensions or values.shape[-1] != IMAGE_BYTES:
        raise _damaged(f"its images are {values.dtype} {values.shape}, not rows of {IMAGE_BYTES:,} uint8")
    return np.ascontiguousarray(values)


def _items(stored: object) -> list[Any]:
    values = stored.values if isinstance(stored, PickledArray) else stored
    if isinstance(values, np.ndarray):
        return list(values.ravel().tolist()) if values.shape[1:] in ((), (1,)) else []
    return list(values) if isinstance(values, list | tuple) else []


def _labels(values: list[Any]) -> list[int]:
    if set(map(type, values)) - {int}:
        raise _damaged("its labels are not whole numbers")
    if max(map(abs, values), default=0) >= 1 << 63:
        raise _damaged("it has a label of more than 64 bits")
    return values


_PROTOCOL = 2  # Python 2's highest
_START = pickle.PROTO + bytes([_PROTOCOL])
_SIGN = b"binfeed subset "
_HEAD = struct.Struct(f"<3sI{len(_SIGN)}s")
_LONGEST_STAMP = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Stamp:
    """The same in every file of one subset. It is a string that the pickle drops, so no consumer sees it.

    It tells that binfeed wrote the file, and keeps what the arrays cannot. There is a file for each class.
    """

    dataset: str
    split: Split
    labels: LabelKind | None
    class_names: tuple[str, ...]
    seed: int
    checksum: str


def subset_name(index: int) -> str:
    return f"data_batch_{index}.pkl"


def subset_bytes(stamp: Stamp, images: NDArray[np.uint8], labels: Sequence[int]) -> bytes:
    """`images` are [rows, 3072]."""
    rows = np.empty((len(labels), 2), object)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        rows[index, 0], rows[index, 1] = image, label
    body = io.BytesIO()
    _PortablePickler(body, _PROTOCOL).dump(rows)
    text = _SIGN + json.dumps(asdict(stamp)).encode()
    dropped = pickle.BINUNICODE + struct.pack("<I", len(text)) + text + pickle.POP
    return _START + dropped + body.getvalue().removeprefix(_START)


def read_stamp(file: IO[bytes]) -> Stamp | None:
    try:
        start, length, sign = _HEAD.unpack(file.read(_HEAD.size))
        if (start, sign) != (_START + pickle.BINUNICODE, _SIGN) or not len(_SIGN) < length < _LONGEST_STAMP:
            return None
        stored = json.loads(file.read(length - len(_SIGN)))
        stored["class_names"] = tuple(map(str, stored["class_names"]))
        return Stamp(**{name: stored[name] for name in Stamp.__annotations__})
    except (struct.error, ValueError, KeyError, TypeError, RecursionError):
        return None


class _PortablePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # numpy 2 would name numpy._core, which numpy 1 lacks. numpy.ndarray is in both.
        if isinstance(value, np.ndarray):
            return np.ndarray, ((0,),), value.__reduce__()[2]
        return NotImplemented
