"""Writes a .npy file that may be larger than memory."""

import os
from pathlib import Path
from typing import Any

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
        saved: NDArray[Any] = np.load(self._path, mmap_mode="r")
        return saved

    def close(self) -> None:
        self._file.close()
