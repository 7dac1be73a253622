"""Fills a batch's rows from image files, with the recipe's library or on the tuned path, byte for byte."""

import threading
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import Record
from binfeed.core.extras import require_extra
from binfeed.core.progress import warn
from binfeed.core.sample import Geometry
from binfeed.data.images import jpeg
from binfeed.data.images.decode import decode, decoded_size, decoder_versions
from binfeed.data.images.file import Store, read_source
from binfeed.data.images.loss import Inspect
from binfeed.recipes.apply import apply_recipe, to_grey, to_resize
from binfeed.recipes.placement import KEPT_SIZES, geometry_of, place, require_resizable
from binfeed.recipes.recipe import ImageRecipe, Interpolation
from binfeed.recipes.tensor import TensorFormat

if TYPE_CHECKING:  # it loads LLVM
    from binfeed.data.images.kernel.resizer import Resizer

TUNED_FROM_IMAGES = 500
"""Fewer images do not repay loading the kernel."""

# Pillow resizes all of a picture, and a very thin one becomes huge. The kernel computes only the crop.
_THIN_RATIO = 100


class ImageProducer:
    """Turns the image files in `root` into tensors, for a recipe whose library is Pillow or torchvision.

    The tuned path is simplejpeg and the compiled kernel. `tuned` forces it on or off; by default the number
    of images decides. It stands in for Pillow alone: torchvision resizes with 16-bit weights, so some of its
    pixels differ.
    """

    def __init__(
        self, root: Store, recipe: ImageRecipe, inspect: Inspect | None = None, tuned: bool | None = None
    ) -> None:
        if recipe.library == "torchvision":
            require_extra("timm", f"The recipe {recipe.name}")
        self._root = root
        self._inspect = inspect
        self._recipe = recipe
        self._tensor = TensorFormat(recipe)
        self._place = lru_cache(KEPT_SIZES)(partial(place, recipe))
        self._wants_tuned = tuned
        self._resizer: Resizer | None = None
        self._fast_buffer: jpeg.Allocate | None = None
        self._loading = threading.Lock()
        self._loaded: list[Resizer | None] = []
        self._prepared_for: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._root, self._recipe, self._inspect, self._wants_tuned), self._prepared_for

    def __setstate__(self, sample_count: int) -> None:
        """Prepare a copy in another process, which loads and checks the kernel for its own CPU and Pillow."""
        self.prepare(sample_count)

    @property
    def tuned(self) -> bool:
        return self._resizer is not None

    def prepare(self, sample_count: int) -> None:
        """Choose the path, and check that the tuned one gives Pillow's bytes on this machine."""
        self._prepared_for = sample_count
        if self._recipe.library == "torchvision":
            import torchvision  # noqa: F401  # here, and not by several threads at once
        if self._wants_tuned or (self._wants_tuned is None and sample_count >= TUNED_FROM_IMAGES):
            self._resizer = self._kernel()
        if self._resizer is None:
            return
        if jpeg.decodes_like_pillow():
            self._fast_buffer = self._resizer.room_for
        else:
            warn(
                "simplejpeg and Pillow decode differently here, so Pillow decodes. That is slower, and exact."
            )

    def check(self, record: Record) -> None:
        size = decoded_size(read_source(self._root, record), self._recipe.exif, self._inspect)
        placement = self._place(*size)
        if self._recipe.library == "torchvision":
            require_resizable(placement, "torchvision")

    def fill(self, record: Record, row: NDArray[Any]) -> Geometry:
        data = read_source(self._root, record)
        return self.store(decode(data, self._recipe.exif, self._fast_buffer, self._inspect), row)

    def store(self, pixels: NDArray[np.uint8], row: NDArray[Any]) -> Geometry:
        """Resize, crop and normalise grey or RGB `pixels` [height, width, 1 or 3] into `row`."""
        pixels = to_grey(pixels) if self._recipe.channels == 1 else pixels
        height, width = pixels.shape[:2]
        placement = self._place(height, width)
        resizer = self._kernel() if max(height, width) > _THIN_RATIO * min(height, width) else self._resizer
        if resizer:
            resizer.store(
                to_resize(self._recipe, pixels), placement, self._tensor.picture_area(row, placement)
            )
            self._tensor.finish(row, placement)
        else:
            apply_recipe(self._recipe, self._tensor, pixels, placement, row)
        return geometry_of(self._recipe, placement, height, width)

    def _kernel(self) -> "Resizer | None":
        """Load the kernel on first use. Gives None, after one warning, if it cannot be used."""
        if self._recipe.library != "pillow":
            return None
        with self._loading:
            if not self._loaded:
                self._loaded.append(self._load_kernel())
        return self._loaded[0]

    def _load_kernel(self) -> "Resizer | None":
        try:
            from binfeed.data.images.kernel.resizer import checked_resizer

            resizer = checked_resizer(cast(Interpolation, self._recipe.interpolation), self._tensor)
            cause = f"does not give the bytes of Pillow {decoder_versions()['pillow']}"
        except Exception as error:  # numba fails in many ways: a newer numpy, a damaged cache, a full disk
            resizer, cause = None, f"cannot be loaded ({type(error).__name__}: {error})"
        if resizer is None:
            warn(f"The tuned kernel {cause}, so Pillow resizes. That is slower, and exact.")
        return resizer
