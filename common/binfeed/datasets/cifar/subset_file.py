"""The files of a subset: a pickled (rows, 2) object array of image and label, behind a stamp."""

import io
import json
import pickle
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from binfeed.datasets.cifar.choice import LabelKind, Split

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
