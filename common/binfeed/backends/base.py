"""What every backend offers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from binfeed.backends.quiet import first_line
from binfeed.errors import BinfeedError
from binfeed.text import tensor_type


@dataclass(frozen=True)
class TensorSpec:
    """A model's input. `shape[0]` is the batch, and None marks a dynamic dimension."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return tensor_type(self.dtype, ("N" if size is None else size for size in self.shape))

    def check(self, batch: NDArray[Any]) -> None:
        if (
            batch.dtype != self.dtype
            or batch.ndim != len(self.shape)
            or any(size not in (None, given) for size, given in zip(self.shape, batch.shape, strict=True))
        ):
            raise BinfeedError(
                f"The model takes {self}, and was given {tensor_type(batch.dtype, batch.shape)}. "
                "Preprocess with the model's recipe."
            )


@dataclass(frozen=True)
class BackendInfo:
    """What ran, for reports. `device` is `cpu` or `cuda:N`, and `device_name` is the hardware's own name."""

    name: str
    device: str
    device_name: str
    precision: str
    versions: Mapping[str, str]


class Backend(Protocol):
    info: BackendInfo
    input: TensorSpec

    def run(self, batch: NDArray[Any]) -> NDArray[Any]:
        """Host to host, and finished when it returns. The result, [rows, ...], is a fresh array."""
        ...


def run_failure(info: BackendInfo, batch: NDArray[Any], error: Exception) -> BinfeedError:
    return BinfeedError(
        f"{info.name} on {info.device} failed on {tensor_type(batch.dtype, batch.shape)}: "
        f"{first_line(error)}. Try a smaller batch, or check that the model takes this shape."
    )
