"""Fills a batch's rows through torchvision's resize of uint8 tensors, as transformers' processors do.

That resize has 16-bit weights, so some pixels differ from Pillow's, and the tuned kernel cannot stand in.
"""

from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import Record
from binfeed.core.extras import require_extra
from binfeed.core.sample import Geometry
from binfeed.data.images.decode import decode, decoded_size, decoder_versions
from binfeed.data.images.file import Store, read_source
from binfeed.data.images.loss import Inspect
from binfeed.recipes.apply import apply_recipe
from binfeed.recipes.placement import Placement, geometry_of, place, require_resizable, to_grey
from binfeed.recipes.recipe import ImageRecipe
from binfeed.recipes.tensor import TensorFormat


class TorchvisionProducer:
    """Turns the image files in `root` into tensors, for a recipe whose library is torchvision."""

    def __init__(self, root: Store, recipe: ImageRecipe, inspect: Inspect | None = None) -> None:
        require_extra("timm", f"The recipe {recipe.name}")
        self._root = root
        self._inspect = inspect
        self._recipe = recipe
        self._tensor = TensorFormat(recipe)

    def prepare(self, sample_count: int) -> None:
        import torchvision  # noqa: F401  # here, and not by several threads at once

    def check(self, record: Record) -> None:
        self._place(*decoded_size(read_source(self._root, record), self._recipe.exif, self._inspect))

    def fill(self, record: Record, row: NDArray[Any]) -> Geometry:
        data = read_source(self._root, record)
        return self.store(decode(data, self._recipe.exif, None, self._inspect), row)

    def store(self, pixels: NDArray[np.uint8], row: NDArray[Any]) -> Geometry:
        """Resize, crop and normalise grey or RGB `pixels` [height, width, 1 or 3] into `row`."""
        pixels = to_grey(pixels) if self._recipe.channels == 1 else pixels
        placement = self._place(*pixels.shape[:2])
        apply_recipe(self._recipe, self._tensor, pixels, placement, row)
        return geometry_of(self._recipe, placement, *pixels.shape[:2])

    def _place(self, height: int, width: int) -> Placement:
        placement = place(self._recipe, height, width)
        require_resizable(placement, "torchvision")
        return placement


def torchvision_versions() -> dict[str, str]:
    """Give the versions of the libraries that could change a set's bytes."""
    return decoder_versions() | {name: version(name) for name in ("torch", "torchvision")}
