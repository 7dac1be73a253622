"""Writes an array that may be larger than memory: as a .npy file, or compressed in a .npz file."""

import io
import math
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.lib.format import dtype_to_descr, write_array_header_1_0
from numpy.typing import NDArray

from binfeed.core.files import writing


class NpyWriter:
    """Writes a .npy file some rows at a time, unbuffered, so that a full disk fails `write`."""

    def __init__(self, path: Path, example: NDArray[Any], rows: int) -> None:
        self._path = path
        header = {
            "descr": dtype_to_descr(example.dtype),
            "fortran_order": False,
            "shape": (rows, *example.shape),
        }
        with writing(path):
            self._file = path.open("wb", buffering=0)
            write_array_header_1_0(self._file, header)

    def write(self, rows: NDArray[Any]) -> None:
        unwritten = memoryview(rows.tobytes())
        with writing(self._path):
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def finish(self) -> NDArray[Any]:
        with writing(self._path):
            os.fsync(self._file.fileno())
        return load_rows(self._path)

    def close(self) -> None:
        self._file.close()


class NpzWriter:
    """Writes a compressed array for each row, named by its number."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._zip = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1)

    def write(self, rows: NDArray[Any]) -> None:
        for row in rows:
            with writing(self._path), self._zip.open(f"{len(self._zip.filelist)}.npy", "w") as member:
                np.save(member, row)

    def finish(self) -> NDArray[Any]:
        with writing(self._path):
            self._zip.close()
            with self._path.open("rb") as file:
                os.fsync(file.fileno())
        return load_rows(self._path)

    def close(self) -> None:
        with suppress(OSError):  # which `write` or `finish` has reported
            self._zip.close()


def load_rows(path: Path) -> NDArray[Any]:
    """Open what either writer wrote, without reading it. A .npz file can only be indexed by its rows."""
    return cast(
        NDArray[Any], _CompressedRows(path) if path.suffix == ".npz" else np.load(path, mmap_mode="r")
    )


class _CompressedRows:
    base = None

    def __init__(self, path: Path) -> None:
        self._zip = zipfile.ZipFile(path)
        first = self[0]
        self.dtype, self.shape = first.dtype, (len(self), *first.shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._zip.filelist)

    def __getitem__(self, rows: int | slice | NDArray[Any]) -> NDArray[Any]:
        if isinstance(rows, slice | np.ndarray):
            return np.stack([self[row] for row in np.arange(len(self))[rows].tolist()])
        return np.asarray(np.load(io.BytesIO(self._zip.read(self._zip.filelist[rows]))))
