"""What any model's file has: an input, perhaps an origin, and bytes that must be whole and stand still."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError, describe_os_error, require_file
from binfeed.core.files import files_sha256
from binfeed.core.text import tensor_type
from binfeed.recipes.quantisation import Quantisation

LOAD_A_PICKLE = "For a whole pickled module, write a function that loads it, and name that as FILE.py:NAME"

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class TensorSpec:
    """A model's input. `shape[0]` is the batch, and None marks a dynamic dimension."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    quantisation: Quantisation | None = None

    def __str__(self) -> str:
        return tensor_type(self.dtype, ("N" if size is None else size for size in self.shape))

    def takes_samples(self, sample_shape: Sequence[int]) -> bool:
        """Whether samples of this shape fit, whatever their type and number."""
        return len(sample_shape) == len(self.shape) - 1 and all(
            size in (None, actual) for size, actual in zip(self.shape[1:], sample_shape, strict=True)
        )

    def check(self, batch: NDArray[Any]) -> None:
        fits = batch.ndim and self.takes_samples(batch.shape[1:]) and self.shape[0] in (None, len(batch))
        if not fits or batch.dtype != self.dtype:
            raise BinfeedError(
                f"The model takes {self}, and was given {tensor_type(batch.dtype, batch.shape)}. "
                "Preprocess with the model's recipe."
            )


@contextmanager
def unchanged(files: Sequence[Path], sha256: str | None = None) -> Iterator[None]:
    """Refuse what the block has read, unless the files stood still meanwhile and have the hash `sha256`."""

    def states() -> list[tuple[int, ...]]:
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in map(os.stat, files)]

    before = states()
    yield
    if (sha256 and files_sha256(files) != sha256) or states() != before:
        raise BinfeedError(
            f"{files[0]} changed while binfeed was using it, so nothing made from it was kept. "
            "Run the command again, on a copy if something still writes to the file."
        )


def total_bytes(files: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in files)


class Origin(NamedTuple):
    """The model that a file was exported from, and the SHA-256 of that model's weights."""

    name: str
    weights_sha256: str


def model_file_start(path: Path, what: str, way_out: str) -> bytes:
    """Read the first bytes of a model's file, refusing one that is missing, empty or only a placeholder."""
    require_file(path, what, way_out)
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise BinfeedError(f"Cannot read {path}: {describe_os_error(error)}") from error
    if not start:
        raise BinfeedError(f"{what} {path} is empty. Copy or make it again.")
    if start == _LFS_POINTER:
        raise BinfeedError(f"{path} is only a Git LFS pointer. Fetch it with: git lfs pull")
    return start
