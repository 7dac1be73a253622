"""Finds the channel order and normalisation that turn known pixels into a tensor's values."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.arrays import agree
from binfeed.core.errors import UsageError
from binfeed.data.images.search.geometry import Probe, pixels_recipe
from binfeed.data.images.source import image_producer
from binfeed.recipes.quantisation import Quantisation
from binfeed.recipes.recipe import ImageRecipe
from binfeed.recipes.tensor import TensorFormat

_USUAL_SCALES = (255.0, 1.0, 127.5, 128.0, 256.0)
_MOST_DECIMALS = 9
_NEARLY_AS_GOOD = 1.05
_SCALE_STEPS = np.linspace(0.998, 1.002, 801)


class _Levels:
    """What the tensors hold for each level of our pixels, as arrays [RGB or grey channel, 256]."""

    def __init__(self, pixels: NDArray[np.uint8], values: NDArray[Any]) -> None:
        shape = (len(pixels), 256)
        cells = (pixels + np.arange(0, 256 * len(pixels), 256)[:, None]).ravel()
        flat = values.ravel().astype(np.float64)
        self.dtype = values.dtype
        self.counts = np.bincount(cells, minlength=256 * len(pixels)).reshape(shape)
        self.means = np.bincount(cells, flat, self.counts.size).reshape(shape) / np.maximum(self.counts, 1)
        self._scatter = float(np.square(flat - self.means.ravel()[cells]).sum())
        self._extremes = np.stack([self.means.ravel()] * 2)
        np.minimum.at(self._extremes[0], cells, flat)
        np.maximum.at(self._extremes[1], cells, flat)

    def lines(self) -> NDArray[np.float64]:
        """Fit value = slope x pixel + intercept, and give [slope or intercept, channel]."""
        weights = np.sqrt(self.counts)
        if self.dtype == np.int8:
            weights = np.where((self.counts > 0) & (abs(self.means + 0.5) < 127), 1.0, 0.0)  # unsaturated
        elif self.dtype == np.float16:  # small values are the precise ones
            weights = (self.counts > 0) / (abs(self.means) + 0.01 * abs(self.means).max() + 1e-9)
        design = np.stack([np.arange(256), np.ones(256)], axis=1)
        fits = [
            np.linalg.lstsq(design * w[:, None], y * w)[0] for w, y in zip(weights, self.means, strict=True)
        ]
        return np.array(fits).T

    def error(self, table: NDArray[Any]) -> float:
        """Give the squared error of a table [channel, 256], which is 0 where it agrees with every value."""
        seen = self.counts > 0
        if all(agree(extreme.reshape(seen.shape)[seen], table[seen]) for extreme in self._extremes):
            return 0.0
        return self._scatter + float((self.counts * np.square(self.means - table)).sum())


def find_values(probes: Sequence[Probe], recipe: ImageRecipe) -> ImageRecipe:
    """Give `recipe` with the channel order and normalisation that fit the probes best.

    Of numbers that fit alike, it takes the recipe's own, or else the shortest, as a person would write them.
    """
    pixels, values = pixels_and_values(probes, recipe)
    orders = {"grey": values} if recipe.channels == 1 else {"rgb": values, "bgr": values[::-1]}
    levels = {order: _Levels(pixels, in_rgb) for order, in_rgb in orders.items()}
    candidates = [
        {"channel_order": order, **changes}
        for order in levels
        for changes in _normalisations(recipe, *levels[order].lines())
    ]
    fits = []
    for changes in sorted(candidates, key=lambda changes: _digits(changes, recipe)):
        with suppress(UsageError):  # numbers that no recipe can hold
            fitted = replace(recipe, **changes)
            table = TensorFormat(fitted).table[:: -1 if fitted.channel_order == "bgr" else 1]
            if not (error := levels[fitted.channel_order].error(table[: len(pixels)])):
                return fitted
            fits.append((error, fitted))
    enough = _NEARLY_AS_GOOD * min(error for error, _ in fits)
    return next(fitted for error, fitted in fits if error <= enough)


def grey_levels(planes: NDArray[Any], recipe: ImageRecipe) -> NDArray[np.float64]:
    """Undo a recipe's normalisation of [channels, height, width], and leave the channels in their order."""
    with np.errstate(all="ignore"):
        values = (recipe.quantisation.to_real(planes) if recipe.quantisation else planes).astype(np.float64)
        mean, std = np.array(recipe.normalisation.for_channels(len(planes)))[..., None, None]
        return values if recipe.dtype == "uint8" else values * std + mean


def pixels_and_values(probes: Sequence[Probe], recipe: ImageRecipe) -> tuple[NDArray[Any], NDArray[Any]]:
    """Give our pixels and their values, each [channel, point], of the probes that the geometry fits."""
    errors = [probe.error(recipe) for probe in probes]
    usual = sorted(errors)[(len(errors) - 1) // 2]
    pixels, values = [], []
    for probe, error in zip(probes, errors, strict=True):
        if error <= 3 * usual + 1e-4 and (view := probe.view(recipe)):
            levels = np.empty(probe.planes.shape, np.uint8)
            image_producer(probe.picture.store, pixels_recipe(recipe), False).fill(
                probe.picture.record, levels
            )
            area = (slice(None), *view.area)
            pixels.append(levels[area].reshape(len(levels), -1))
            values.append(probe.planes[area].reshape(len(levels), -1))
    return np.concatenate(pixels, axis=1), np.concatenate(values, axis=1)


def _normalisations(
    recipe: ImageRecipe, slopes: NDArray[np.float64], intercepts: NDArray[np.float64]
) -> Iterator[dict[str, Any]]:
    """Yield changes to the recipe that come near the channels' lines, beginning with none."""
    yield {}
    if recipe.dtype == "uint8" or not (slopes > 0).all():
        return
    means, stds = np.resize(-intercepts / slopes, 3), np.resize(1 / slopes, 3)  # on the scale of 0 to 255
    unscaled = {"quantisation": Quantisation(1, 0)} if recipe.dtype == "int8" else {}
    for scale in (1.0,) if unscaled else dict.fromkeys((recipe.scale, *_USUAL_SCALES)):
        for mean, std in product(
            _roundings(means / scale, recipe.mean), _roundings(stds / scale, recipe.std)
        ):
            yield {"scale": scale, "mean": mean, "std": std, **unscaled}
    if recipe.dtype == "int8":
        own_means, own_stds = (np.array(values) * recipe.scale for values in (recipe.mean, recipe.std))
        step = float((stds / own_stds).mean())
        zero_point = round(float(((own_means - means) / stds).mean()))
        steps = [f"{step:.{digits}g}" for digits in (2, 3, 4)] + [
            f"{each:.6g}" for each in step * _SCALE_STEPS
        ]
        with suppress(UsageError):
            yield from ({"quantisation": Quantisation(float(each), zero_point)} for each in steps)


def _roundings(values: NDArray[np.float64], own: tuple[float, ...]) -> list[tuple[float, ...]]:
    rounded = (tuple(round(value, n) + 0.0 for value in values.tolist()) for n in range(_MOST_DECIMALS))
    return list(dict.fromkeys([own, own[::-1], *rounded]))


def _digits(changes: dict[str, Any], recipe: ImageRecipe) -> int:
    """Count what it takes to write the changes, where a number that repeats is written once."""
    new = [value for name, value in changes.items() if value != getattr(recipe, name)]
    numbers = [each for value in new for each in (set(value) if isinstance(value, tuple) else [value])]
    return len(new) + sum(
        len(str(each).replace(".", "").strip("-0")) for each in numbers if not isinstance(each, str)
    )
