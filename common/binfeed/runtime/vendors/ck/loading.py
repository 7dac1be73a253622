"""From CK's image files to a model's input, by CK's steps in CK's order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, reason_table, tensor_type
from binfeed.recipes.recipe import ImageRecipe, Normalisation
from binfeed.runtime.vendors.ck import variables as ck


@dataclass(frozen=True, kw_only=True)
class Loading:
    """CK's steps for files of `shape` (height, width, channels). `means` and `stds` are RGB, or empty."""

    shape: tuple[int, int, int]
    disk_type: np.dtype[Any]
    input_type: np.dtype[Any]
    layout: str
    bgr: bool
    value_range: tuple[float, float] | None
    subtract_mean: bool
    means: tuple[float, ...]
    stds: tuple[float, ...]

    @classmethod
    def from_variables(cls, env: ck.Variables) -> Self:
        channels = env.count(ck.CHANNELS, 3)
        (lower,), (upper,) = env.numbers(ck.LOWER) or (-1.0,), env.numbers(ck.UPPER) or (1.0,)
        normalise = env.switch(ck.NORMALISE)
        if normalise and lower == upper:
            raise env.wrong(ck.UPPER, f"another number than {ck.LOWER}")
        if 0 in (stds := env.numbers(ck.STDS, channels)):
            raise env.wrong(ck.STDS, "numbers that can be divided by")
        return cls(
            shape=(env.count(ck.HEIGHT, 0), env.count(ck.WIDTH, 0), channels),
            disk_type=env.dtype(ck.DISK_TYPE, "uint8"),
            input_type=env.dtype(ck.INPUT_TYPE, "float32"),
            layout=env.text(ck.LAYOUT) or "NCHW",
            bgr=env.switch(ck.BGR),
            value_range=(lower, upper) if normalise else None,
            subtract_mean=env.switch(ck.SUBTRACT_MEAN, default=True),
            means=env.numbers(ck.MEANS, channels),
            stds=stds,
        )

    @property
    def normalised_on_disk(self) -> bool:
        return self.disk_type == np.float32

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        height, width, channels = self.shape
        if self.layout == "NCHW":
            return channels, height, width
        return height, width, max(channels, 4) if self.layout == "CHW4" else channels

    def require_files(self, paths: Sequence[Path]) -> None:
        """Refuse missing and misshapen files, before the model is loaded or any result is deleted."""
        expected = math.prod(self.shape) * self.disk_type.itemsize
        faults = []
        for path in paths:
            if not path.is_file():
                faults.append((path, "missing"))
            elif (size := path.stat().st_size) != expected:
                faults.append((path, counted(size, "byte")))
        if faults:
            raise BinfeedError(
                f"{len(faults):,} of {counted(len(paths), 'image file')} cannot be read as "
                f"{tensor_type(self.disk_type, self.shape)}, which is {expected:,} bytes:\n"
                f"{reason_table(faults, 10)}\nCheck {ck.HEIGHT[0]}, {ck.WIDTH[0]} and {ck.DISK_TYPE} "
                "(float32 for .rgbf32), or preprocess again."
            )

    def batch(self, paths: Sequence[Path], rows: int) -> NDArray[Any]:
        """Load a batch of [rows, *sample_shape], with zeros after the images."""
        batch = np.zeros((rows, *self.sample_shape), self.input_type)
        for row, path in zip(batch, paths, strict=False):
            values = np.fromfile(path, self.disk_type)
            if values.size != math.prod(self.shape):
                raise BinfeedError(f"{path} changed while binfeed was running. Repeat the command.")
            image = self.normalised(values.reshape(self.shape))
            if self.input_type == np.int8:
                image = image.clip(-128, 127)
            pixels = row.transpose(1, 2, 0) if self.layout == "NCHW" else row[..., : self.shape[2]]
            pixels[...] = image
        return batch

    def normalisation(self, recipe: ImageRecipe | None) -> Normalisation | None:
        """Find what the files' recipe and these steps together do to a colour picture, if known."""
        if self.shape[2] != 3 or (self.normalised_on_disk and recipe is None):
            return None
        levels = np.array([[[0] * 3, [255] * 3]], np.float64)
        if recipe and self.normalised_on_disk:
            levels = (levels / recipe.scale - recipe.mean) / recipe.std
        black, white = self.normalised(levels)[0].astype(np.float64)
        std = 255 / (white - black)
        return Normalisation(tuple(-black * std), tuple(std))

    def normalised(self, image: NDArray[Any]) -> NDArray[np.float32]:
        """Bring an image of [height, width, channels] to the model's channel order and scale."""
        order = slice(None, None, -1 if self.bgr else 1)
        values = image[..., order].astype(np.float32)
        if self.normalised_on_disk:
            return values
        if self.value_range:
            lower, upper = self.value_range
            values /= 255.0 / (upper - lower)
            values += lower
        if self.means:
            values -= np.array(self.means, np.float32)[order]
        elif self.subtract_mean:
            values -= values.mean(axis=(0, 1), keepdims=True)
        if self.stds:
            values /= np.array(self.stds, np.float32)[order]
        return values
