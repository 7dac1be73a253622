"""Gives a model a set's values in its own form, where only the layout or the input's type differs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.text import tensor_type
from binfeed.recipes.quantisation import Quantisation
from binfeed.recipes.recipe import IMPORTED, ImageRecipe
from binfeed.recipes.tensor import TensorFormat
from binfeed.runtime.models.input_quantisation import input_quantisation
from binfeed.runtime.models.model import Model, TensorSpec
from binfeed.runtime.models.onnx_model import OnnxModel

_NEARLY_WHOLE = 0.05  # of a grey level


@dataclass(frozen=True)
class Conversion:
    """From the tensors of the recipe `given` to those of `taken`, then to `dtype` by any `quantisation`."""

    given: ImageRecipe
    taken: ImageRecipe
    dtype: np.dtype[Any]
    quantisation: Quantisation | None = None

    @cached_property
    def _levels(self) -> NDArray[Any] | None:
        """[channel, pixel value], where pixels are to be normalised."""
        if self.given.dtype == "uint8" and self.taken.dtype != "uint8":
            return TensorFormat(self.taken).table
        return None

    def describe(self, model: Model) -> str:
        has = tensor_type(self.given.dtype, self.given.sample_shape)
        takes = tensor_type(self.dtype, self.taken.sample_shape)
        how = f", by the scale and zero point {self.quantisation}" if self.quantisation else ""
        if self._levels is not None:
            how = f", normalised with {self.taken.normalisation_text}{how}"
        return f"{model.name} gets the set's {has} as {takes}{how}. That is not timed."

    def __call__(self, batch: NDArray[Any]) -> NDArray[Any]:
        given, taken = self.given, self.taken
        planes = batch if given.layout == "nchw" else np.moveaxis(batch, 3, 1)
        if given.quantisation and not taken.quantisation:
            planes = given.quantisation.to_real(planes)
        elif (tables := self._levels) is not None:
            planes = np.stack([tables[each].take(planes[:, each]) for each in range(given.channels)], axis=1)
        elif taken.dtype == "uint8" and given.dtype != "uint8":
            planes = self._pixels(planes)
        if self.quantisation:
            planes = self.quantisation.to_integers(planes, self.dtype)
        return np.ascontiguousarray(
            planes if taken.layout == "nchw" else np.moveaxis(planes, 1, 3), self.dtype
        )

    def _pixels(self, planes: NDArray[Any]) -> NDArray[Any]:
        mean, std = (np.array(each, np.float32)[:, None, None] for each in self.given.normalisation)
        levels = planes * std + mean
        pixels: NDArray[Any] = levels.round().clip(0, 255)
        if not np.abs(levels - pixels).max() <= _NEARLY_WHOLE:
            raise BinfeedError(
                "The model takes pixels, which this set no longer gives. Make it with --dtype uint8."
            )
        return pixels


def plan_conversion(tensors: BatchSet | ImageRecipe, model: Model, spec: TensorSpec) -> Conversion | None:
    """Find how pictures' tensors become the input `spec`. None where they are that already, or cannot be."""
    if (given := tensors.image_recipe if isinstance(tensors, BatchSet) else tensors) is None:
        return None
    taken = given
    if not spec.takes_samples(given.sample_shape):
        taken = replace(given, layout="nhwc" if given.layout == "nchw" else "nchw")
    if not spec.takes_samples(taken.sample_shape):
        return None
    quantisation = quantisation_of(model, spec) if spec.dtype.kind != "f" else None
    if spec.dtype == given.dtype and not (quantisation and given.dtype == "uint8"):
        return None if taken is given else Conversion(given, taken, spec.dtype)
    takes_values = spec.dtype.kind == "f" or quantisation is not None
    if takes_values and given.dtype != "uint8":
        return Conversion(given, replace(taken, dtype="float32", quantisation=None), spec.dtype, quantisation)
    own = model.recipe or given  # plain pixels get the model's own normalisation
    if given.name == IMPORTED or not isinstance(own, ImageRecipe) or own.channels != given.channels:
        return None
    if takes_values:
        taken = replace(
            taken, dtype="float32", scale=own.scale, mean=own.mean, std=own.std, arithmetic=own.arithmetic
        )
        return Conversion(given, taken, spec.dtype, quantisation)
    if spec.dtype == "uint8" and given.dtype == "float32":
        return Conversion(given, replace(taken, dtype="uint8"), spec.dtype)
    return None


def quantisation_of(model: Model, spec: TensorSpec) -> Quantisation | None:
    """Give the scale and zero point that the model applies to its input, if it states any."""
    if isinstance(model, OnnxModel) and spec.dtype == "int8" and not spec.quantisation:
        return input_quantisation(model.file.path)
    return spec.quantisation
