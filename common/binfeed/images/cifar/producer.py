"""Fills a batch's rows from CIFAR's images, and checks them. They need no decoding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import Record, new_checksum
from binfeed.images.cifar.contents import SIDE
from binfeed.images.cifar.reader import CifarImages
from binfeed.images.geometry import Axis, place
from binfeed.images.opencv import OpenCvProducer
from binfeed.images.producer import ImageProducer
from binfeed.images.tensor import TensorFormat
from binfeed.recipes.recipe import ImageRecipe
from binfeed.sources.checker import CheckResult

_UNTOUCHED = Axis(SIDE, SIDE, first=0, kept=SIDE, offset=0)


class CifarProducer:
    """Turns CIFAR's images into tensors, handing them to `resizing` if the recipe resizes or crops."""

    def __init__(
        self, images: CifarImages, recipe: ImageRecipe, resizing: ImageProducer | OpenCvProducer
    ) -> None:
        self._images = images
        self._tensor = TensorFormat(recipe)
        self._placement = place(recipe, SIDE, SIDE)
        self._resizing = None if self._placement == (_UNTOUCHED, _UNTOUCHED) else resizing

    def prepare(self, sample_count: int) -> None:
        if self._resizing:
            self._resizing.prepare(sample_count)

    def check(self, record: Record) -> None:
        """Do nothing, since every file was checked as it was read."""

    def fill(self, record: Record, row: NDArray[Any]) -> None:
        pixels = self._images.planes(record.source).transpose(1, 2, 0)
        if self._resizing:
            self._resizing.store(np.ascontiguousarray(pixels), row)
        else:
            self._tensor.store(pixels, self._tensor.picture_area(row, self._placement))


@dataclass(frozen=True)
class CifarChecker:
    """Gives verify-dataset each image's digest, by which it finds duplicates."""

    images: CifarImages

    def check(self, record: Record) -> CheckResult:
        return CheckResult(new_checksum(self.images.planes(record.source).data).digest())
