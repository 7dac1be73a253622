"""Fills a batch's rows through OpenCV's own decoders and resize, as MLPerf and CK do."""

import threading
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError
from binfeed.core.extras import import_cv2
from binfeed.core.sample import Geometry
from binfeed.data.images import jpeg
from binfeed.data.images.decode import decoded_size
from binfeed.data.images.file import Store, read_source
from binfeed.data.images.loss import Inspect
from binfeed.data.images.producer import ImageProducer
from binfeed.recipes.apply import to_resize
from binfeed.recipes.placement import Placement, geometry_of, require_resizable
from binfeed.recipes.recipe import ImageRecipe

OPENCV_FILTERS = {
    "nearest": "INTER_NEAREST",
    "bilinear": "INTER_LINEAR",
    "bicubic": "INTER_CUBIC",
    "lanczos": "INTER_LANCZOS4",
    "area": "INTER_AREA",
}
_HUGE_PIXELS = 20_000_000


class OpenCvProducer(ImageProducer):
    """The producer for a recipe whose library is OpenCV, which has no tuned path."""

    def __init__(
        self, root: Store, recipe: ImageRecipe, inspect: Inspect | None = None, tuned: bool | None = None
    ) -> None:
        self._cv2 = cv2 = import_cv2(f"The recipe {recipe.name}")
        super().__init__(root, recipe, inspect, tuned)
        self._filter = getattr(cv2, OPENCV_FILTERS[recipe.interpolation])
        colours = cv2.IMREAD_GRAYSCALE if recipe.channels == 1 else cv2.IMREAD_COLOR
        self._flags = colours | (cv2.IMREAD_IGNORE_ORIENTATION if recipe.exif == "ignore" else 0)
        self._one_huge_at_a_time = threading.Lock()

    def check(self, record: Record) -> None:
        self._decode(record)

    def fill(self, record: Record, row: NDArray[Any]) -> Geometry:
        return self._store(*self._decode(record), row)

    def store(self, pixels: NDArray[np.uint8], row: NDArray[Any]) -> Geometry:
        """Resize, crop and normalise RGB `pixels` [height, width, 3] into `row`."""
        is_grey = self._recipe.channels == 1
        turned = self._cv2.cvtColor(pixels, self._cv2.COLOR_RGB2GRAY) if is_grey else pixels[..., ::-1]
        return self._store(turned, self._place(*pixels.shape[:2]), row)

    def _store(self, bgr: NDArray[np.uint8], placement: Placement, row: NDArray[Any]) -> Geometry:
        geometry = geometry_of(self._recipe, placement, *bgr.shape[:2])
        bgr, (rows, columns) = to_resize(self._recipe, bgr), placement
        with self._one_huge_at_a_time if rows.resized * columns.resized > _HUGE_PIXELS else nullcontext():
            resized = self._cv2.resize(bgr, (columns.resized, rows.resized), interpolation=self._filter)
            # Channels are resized apart, so turning only the crop into RGB gives the same bytes.
            crop = resized[rows.first :, columns.first :][: rows.kept, : columns.kept]
            crop = np.dstack([crop] * 3) if crop.ndim == 2 else crop[..., ::-1]
            self._tensor.store(crop, self._tensor.picture_area(row, placement))
        return geometry

    def _decode(self, record: Record) -> tuple[NDArray[np.uint8], Placement]:
        data = read_source(self._root, record)
        # OpenCV passes half a JPEG, and has far higher limits.
        decoded_size(data, "ignore", self._inspect)
        try:
            bgr = self._cv2.imdecode(np.frombuffer(jpeg.with_end_marker(data), np.uint8), self._flags)
        except self._cv2.error:
            bgr = None
        if bgr is None:
            raise BrokenSampleError("unreadable", "OpenCV cannot read it: convert it to PNG or JPEG")
        placement = self._place(*bgr.shape[:2])
        require_resizable(placement, "OpenCV")
        return bgr, placement
