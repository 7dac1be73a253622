"""The formats of CIFAR's files: reads the pickled and binary ones, and reads and writes a subset's."""

import io
import json
import pickle
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.checked_json import from_json
from binfeed.core.errors import BrokenSampleError
from binfeed.core.names import decode_text
from binfeed.core.text import byte_size, counted
from binfeed.core.unpickling import (
    PickledArray,
    TruncatedPickleError,
    UnreadablePickleError,
    as_text,
    load_plain_data,
)
from binfeed.data.images.cifar.archive import CifarFile
from binfeed.data.sources.options import LabelKind, Split

SIDE = 32
IMAGE_BYTES = 3 * SIDE * SIDE

_PROTOCOL = 2  # Python 2's highest
_START = pickle.PROTO + bytes([_PROTOCOL])
_SIGNATURE = b"binfeed subset "
_STAMP_HEADER = struct.Struct(f"<3sI{len(_SIGNATURE)}s")
_LONGEST_STAMP = 1 << 24
_MOST_NAMES_BYTES = 1_000_000
_MOST_LABELS = 1_000_000  # a file of MAX_BYTES has fewer images


class CifarRows(NamedTuple):
    """The images and labels of one file.

    `images` are [rows, 3072]: the planes R, G and B. `kind` is None for CIFAR-10's only labels.
    """

    images: NDArray[np.uint8]
    labels: list[int]
    kind: LabelKind | None


@dataclass(frozen=True, kw_only=True)
class SubsetStamp:
    """The mark in each file of a subset: proof that binfeed wrote it, and the facts that arrays cannot hold.

    It is stored as a string that unpickling drops, so no consumer sees it. All files of a subset have the
    same stamp, and there are as many files as classes. `caveats` are the doubts that were accepted.
    """

    dataset: str
    split: Split
    labels: LabelKind | None
    class_names: tuple[str, ...]
    seed: int
    checksum: str
    caveats: tuple[str, ...] = ()


def read_rows(member: CifarFile, label_kind: LabelKind) -> CifarRows:
    """Read a file of images, in any of its forms. Raises BrokenSampleError."""
    if member.name.endswith(".bin"):
        rows = _binary_rows(member, label_kind)
    elif isinstance(loaded := _unpickled(member), PickledArray):
        rows = _subset_rows(loaded, member.size)
    else:
        rows = _dict_rows(_by_text_keys(loaded), label_kind)
    if len(rows.images) != len(rows.labels):
        counts = f"{counted(len(rows.images), 'row')} and {counted(len(rows.labels), 'label')}"
        raise _damaged(f"it has {counts}")
    if not rows.labels:
        raise BrokenSampleError("truncated", "it has no images")
    return rows


def read_class_names(member: CifarFile, kind: LabelKind | None) -> tuple[str, ...]:
    """Read a text or pickled file of class names. Raises BrokenSampleError."""
    if member.size > _MOST_NAMES_BYTES:
        raise _damaged(f"it is too large for a list of class names: {byte_size(member.size)}")
    if member.name.endswith(".txt"):
        with member.open() as file:
            text = decode_text(file.read())
        names = list(filter(None, map(str.strip, text.splitlines())))
    else:
        stored = _by_text_keys(_unpickled(member)).get(f"{kind}_label_names" if kind else "label_names")
        texts = [text if isinstance(text, str | bytes) else "" for text in _items(stored)]
        if sum(map(len, texts)) > member.size:  # one name, given over and over
            raise _damaged("it claims longer names than it can hold")
        names = [decode_text(text) if isinstance(text, bytes) else text for text in texts]
    if not names or not all(names):
        raise _damaged("it has no list of class names")
    return tuple(names)


def read_stamp(file: IO[bytes]) -> SubsetStamp | None:
    """Read the stamp at the start of a subset's file. Any other file gives None."""
    try:
        start, length, signature = _STAMP_HEADER.unpack(file.read(_STAMP_HEADER.size))
        is_stamp = (start, signature) == (_START + pickle.BINUNICODE, _SIGNATURE)
        if not (is_stamp and len(_SIGNATURE) < length < _LONGEST_STAMP):
            return None
        return from_json(SubsetStamp, json.loads(file.read(length - len(_SIGNATURE))))
    except (struct.error, ValueError, RecursionError):
        return None


def subset_name(index: int) -> str:
    return f"data_batch_{index}.pkl"


def subset_bytes(stamp: SubsetStamp, images: NDArray[np.uint8], labels: Sequence[int]) -> bytes:
    """Pickle `images` [rows, 3072] and their labels as one file of a subset, which Python 2 can read too."""
    rows = np.empty((len(labels), 2), object)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        rows[index, 0], rows[index, 1] = image, label
    body = io.BytesIO()
    _PortablePickler(body, _PROTOCOL).dump(rows)
    text = _SIGNATURE + json.dumps(asdict(stamp)).encode()
    dropped = pickle.BINUNICODE + struct.pack("<I", len(text)) + text + pickle.POP
    return _START + dropped + body.getvalue().removeprefix(_START)


def _damaged(reason: str) -> BrokenSampleError:
    return BrokenSampleError("damaged", reason)


def _unpickled(member: CifarFile) -> object:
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


def _binary_rows(member: CifarFile, label_kind: LabelKind) -> CifarRows:
    label_bytes = 1 if "batch" in member.stem else 2
    with member.open() as file:
        data = np.frombuffer(file.read(), np.uint8)
    if len(data) % (width := label_bytes + IMAGE_BYTES):
        raise BrokenSampleError(
            "truncated", f"it is truncated: {len(data):,} bytes are no whole number of {width:,}-byte records"
        )
    records = data.reshape(-1, width)
    labels = records[:, 0 if label_kind == "coarse" else label_bytes - 1].tolist()
    return CifarRows(records[:, label_bytes:], labels, label_kind if label_bytes == 2 else None)


def _dict_rows(stored: dict[str, object], label_kind: LabelKind) -> CifarRows:
    key = f"{label_kind}_labels" if stored.keys() & {"fine_labels", "coarse_labels"} else "labels"
    if lacking := [name for name in ("data", key) if name not in stored]:
        raise _damaged(f"it has no {' and no '.join(map(repr, lacking))}")
    return CifarRows(
        _pixels(stored["data"], 2), _labels(_items(stored[key])), None if key == "labels" else label_kind
    )


def _subset_rows(array: PickledArray, file_bytes: int) -> CifarRows:
    if not isinstance(array.values, list) or array.shape[1:] != (2,):
        raise _damaged(f"its array has the shape {array.shape}, not rows of an image and a label")
    images = array.values[::2]
    if len(images) * IMAGE_BYTES > file_bytes:  # one image, named over and over
        raise _damaged(f"it claims {len(images):,} images, more than {file_bytes:,} bytes can hold")
    stacked = np.array([_pixels(image, 1) for image in images], np.uint8)
    return CifarRows(stacked, _labels(array.values[1::2]), None)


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
        is_list = values.shape[1:] in ((), (1,)) and values.size <= _MOST_LABELS
        return list(values.ravel().tolist()) if is_list else []
    return list(values) if isinstance(values, list | tuple) else []


def _labels(values: list[Any]) -> list[int]:
    if set(map(type, values)) - {int}:
        raise _damaged("its labels are not whole numbers")
    if max(map(abs, values), default=0) >= 1 << 63:
        raise _damaged("it has a label of more than 64 bits")
    return values


class _PortablePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # numpy 2 would name numpy._core, which numpy 1 lacks. numpy.ndarray is in both.
        if isinstance(value, np.ndarray):
            return np.ndarray, ((0,),), value.__reduce__()[2]
        return NotImplemented
