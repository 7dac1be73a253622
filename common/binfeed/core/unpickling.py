"""Reads pickles of plain data, and of plain numpy arrays. Nothing that a pickle names is imported or called.

numpy's own constructors trust their arguments, so a pickle only ever reaches the stand-ins below.
"""

import math
import pickle
import re
import struct
from collections.abc import Callable
from typing import IO, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

_DTYPE_CODE = re.compile(r"[iu][1248]|f[248]|b1|O[48]|[SU][1-9][0-9]{0,3}")
_OPCODES = """
    PROTO FRAME STOP MARK POP POP_MARK NONE NEWTRUE NEWFALSE INT BININT BININT1 BININT2 LONG LONG1 FLOAT
    BINFLOAT STRING BINSTRING SHORT_BINSTRING BINBYTES SHORT_BINBYTES BINBYTES8 UNICODE BINUNICODE
    SHORT_BINUNICODE BINUNICODE8 TUPLE EMPTY_TUPLE TUPLE1 TUPLE2 TUPLE3 LIST EMPTY_LIST APPEND APPENDS
    EMPTY_DICT GET BINGET LONG_BINGET PUT BINPUT LONG_BINPUT MEMOIZE GLOBAL STACK_GLOBAL REDUCE
"""
# A step may make an object of 70 bytes out of one byte. Files of arrays take a step for 100 bytes or more.
_FREE_STEPS, _BYTES_FOR_A_STEP = 200_000, 50


class UnreadablePickleError(Exception):
    """A pickle is damaged, or holds more than plain data. The message can follow the file's name."""


class TruncatedPickleError(UnreadablePickleError):
    pass


def load_plain_data(file: IO[bytes], size: int, *, arrays: bool = False) -> object:
    """Load a pickle of plain data from a file of `size` bytes.

    With `arrays`, numpy's arrays arrive as PickledArray, and Python 2's strings as bytes. A large file must
    then be mostly arrays, which keeps its memory near its size.
    """
    try:
        return _Unpickler(file, size, arrays).load()
    except (UnreadablePickleError, OSError):
        raise
    except Exception as error:  # damage shows as almost any exception
        raise UnreadablePickleError("it is damaged, or is not a pickle") from error


def as_text(value: object) -> str:
    """Give a pickled string as text, though Python 2's arrive as bytes. Anything else is empty."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""


def _not_plain(what: str) -> UnreadablePickleError:
    return UnreadablePickleError(f"it {what}, and only plain data is read")


class _Dtype:
    def __init__(self, code: object, *_flags: object) -> None:
        if not _DTYPE_CODE.fullmatch(name := as_text(code)):
            raise _not_plain(f"holds an array of the type {name[:20]!r}")
        self.dtype: np.dtype[Any] = np.dtype("O" if name[0] == "O" else name)

    def restore(self, state: Any) -> None:
        """Take only the byte order. A forged size or flag could turn bytes into pointers."""
        if any(part is not None for part in state[2:5]):
            raise _not_plain("holds an array with fields")
        if as_text(state[1]) == ">":
            self.dtype = self.dtype.newbyteorder(">")


class PickledArray:
    """Stands in for a numpy array. `values` view the pickle's bytes, or list its objects in C order."""

    def __init__(self, *_claimed: object) -> None:
        self.shape: tuple[int, ...] = (0,)
        self.values: NDArray[Any] | list[object] = []

    def restore(self, state: Any) -> None:
        shape, kind, fortran, data = state[-4:]
        if len(shape) > 4 or not all(type(side) is int and 0 <= side < 1 << 32 for side in shape):
            raise ValueError("not a shape")
        holds_objects = kind.dtype.hasobject
        if not isinstance(data, list if holds_objects else bytes):
            raise _not_plain("holds an array whose contents are not of its type")
        if len(data) != math.prod(shape) * (1 if holds_objects else kind.dtype.itemsize):
            raise UnreadablePickleError(f"an array claims the shape {tuple(shape)}, and holds another amount")
        self.shape = tuple(shape)
        if isinstance(data, list):
            self.values = data
        else:
            self.values = np.frombuffer(data, kind.dtype).reshape(shape, order="F" if fortran else "C")


def _from_buffer(data: object, kind: object, shape: object, order: object) -> PickledArray:
    array = PickledArray()
    array.restore((shape, kind, order == "F", data))
    return array


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.ndarray": PickledArray,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "__builtin__.bytes": lambda: b"",
}


class _Bounded:
    """A file that refuses a claimed length before any memory is set aside for it."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size

    def read(self, count: int) -> bytes:
        if count > self._size or len(data := self._file.read(count)) < count:
            raise self._truncated()
        return data

    def readline(self) -> bytes:
        if not (line := self._file.readline()).endswith(b"\n"):
            raise self._truncated()
        return line

    def _truncated(self) -> TruncatedPickleError:
        return TruncatedPickleError(f"it is truncated after {self._size:,} bytes")


class _Opcodes(dict[int, Callable[[Any], None]]):
    def __missing__(self, code: int) -> Callable[[Any], None]:
        raise _not_plain("is damaged, or is no pickle, or builds objects")


class _CountedOpcodes(_Opcodes):
    steps_left = 0

    def __getitem__(self, code: int) -> Callable[[Any], None]:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise UnreadablePickleError("it holds too many small objects, where arrays belong")
        return super().__getitem__(code)


class _Unpickler(pickle._Unpickler):
    """An unpickler that knows only the opcodes of plain data.

    It extends the one in Python: the one in C has no opcode table, and lets a memo index claim gigabytes.
    """

    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: IO[bytes], size: int, arrays: bool) -> None:
        super().__init__(_Bounded(file, size), encoding="bytes" if arrays else "utf-8")
        self._bytes_left = self._text_left = size
        self._allowed: dict[str, Callable[..., object]] = {}
        if arrays:
            self._allowed = _STAND_INS | {
                "_codecs.encode": self._encode,
                "numpy.core.multiarray.scalar": self._scalar,
            }
            self.dispatch = counted = _CountedOpcodes(self.dispatch)  # type: ignore[misc]
            counted.steps_left = _FREE_STEPS + size // _BYTES_FOR_A_STEP

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("not a name")
        if found := self._allowed.get(f"{module}.{name}".replace("numpy._core.", "numpy.core.")):
            return found
        raise _not_plain(f"asks for {module[:80]}.{name[:80]}")

    def _encode(self, text: str, encoding: object) -> bytes:
        """Stand in for `codecs.encode`, by which protocol 2 writes bytes. The memo must not multiply them."""
        self._bytes_left -= len(text)
        if encoding != "latin1" or self._bytes_left < 0:
            raise ValueError("not bytes")
        return text.encode("latin1")

    def _scalar(self, kind: _Dtype, data: bytes) -> object:
        """Stand in for numpy's `scalar`. The memo must not multiply a text either."""
        if kind.dtype.kind != "U":
            return np.frombuffer(data, kind.dtype).item() if kind.dtype.kind in "iufb" else data
        self._text_left -= len(data)
        if self._text_left < 0:
            raise ValueError("not text")
        return data.decode("utf-32-le")

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], PickledArray | _Dtype):
            raise _not_plain("changes an object")
        self.stack[-1].restore(state)

    def _bytearray(self) -> None:
        self.stack.append(self.read(struct.unpack("<Q", self.read(8))[0]))

    def _set(self, items: list[Any]) -> None:
        # Hashing a deeply nested tuple overflows the C stack.
        if not all(isinstance(key, str | bytes | int) for key in items[::2]):
            raise _not_plain("has a key that is neither text nor a whole number")
        dict.update(self.stack[-1], zip(items[::2], items[1::2], strict=True))

    def _set_one(self) -> None:
        self._set([self.stack.pop(-2), self.stack.pop()])

    def _set_marked(self) -> None:
        self._set(self.pop_mark())

    def _dict(self) -> None:
        items = self.pop_mark()
        self.stack.append({})
        self._set(items)

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = _Opcodes(
        {
            code: pickle._Unpickler.dispatch[code]
            for (code,) in map(vars(pickle).__getitem__, _OPCODES.split())
        }
        | {
            pickle.BUILD[0]: _build,
            pickle.BYTEARRAY8[0]: _bytearray,
            pickle.SETITEM[0]: _set_one,
            pickle.SETITEMS[0]: _set_marked,
            pickle.DICT[0]: _dict,
        }
    )
