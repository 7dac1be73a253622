"""Fills a batch's rows through OpenCV's own decoders and resize, as MLPerf, CK and YOLO do."""

import threading
from contextlib import nullcontext
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError
from binfeed.core.extras import import_cv2
from binfeed.core.progress import warn
from binfeed.core.sample import Geometry
from binfeed.data.images import jpeg
from binfeed.data.images.decode import decoded_size, is_intact_plain_png
from binfeed.data.images.file import Store, read_source
from binfeed.data.images.loss import Inspect
from binfeed.data.images.producer import ImageProducer
from binfeed.recipes.apply import to_resize
from binfeed.recipes.placement import KEPT_SIZES, Axis, Placement, geometry_of, require_resizable
from binfeed.recipes.recipe import ImageRecipe
from binfeed.recipes.tensor import noise

OPENCV_FILTERS = {
    "nearest": "INTER_NEAREST",
    "bilinear": "INTER_LINEAR",
    "bicubic": "INTER_CUBIC",
    "lanczos": "INTER_LANCZOS4",
    "area": "INTER_AREA",
}
_HUGE_PIXELS = 20_000_000


class OpenCvProducer(ImageProducer):
    """The producer for a recipe whose library is OpenCV.

    OpenCV hides damage, so a file is decoded a second time to check it, unless its checksums vouch for it.
    On the tuned path, simplejpeg checks and decodes an ordinary JPEG at once.
    """

    def __init__(
        self, root: Store, recipe: ImageRecipe, inspect: Inspect | None = None, tuned: bool | None = None
    ) -> None:
        self._cv2 = cv2 = import_cv2(f"The recipe {recipe.name}")
        super().__init__(root, recipe, inspect, tuned)
        self._filter = getattr(cv2, OPENCV_FILTERS[recipe.interpolation])
        colours = cv2.IMREAD_GRAYSCALE if recipe.channels == 1 else cv2.IMREAD_COLOR
        self._flags = colours | (cv2.IMREAD_IGNORE_ORIENTATION if recipe.exif == "ignore" else 0)
        if recipe.crop_mode == "blob":
            self._place = lru_cache(KEPT_SIZES)(partial(_blob_placement, recipe))
        self._one_huge_at_a_time = threading.Lock()
        self._uses_simplejpeg = False
        self._tiny_jpeg = cv2.imencode(".jpg", noise(2, 3, 1))[1].tobytes()

    @property
    def tuned(self) -> bool:
        return self._uses_simplejpeg

    def prepare(self, sample_count: int) -> None:
        """Take the tuned path, which costs nothing to load, if it gives OpenCV's bytes on this machine."""
        self._prepared_for = sample_count
        if self._wants_tuned is False or self._recipe.channels == 1:
            return
        self._uses_simplejpeg = jpeg.decodes_like(lambda data: self._imdecode(data).tobytes(), as_bgr=True)
        if not self._uses_simplejpeg:
            warn(
                "simplejpeg and OpenCV decode differently here, so OpenCV decodes. That is slower, and exact."
            )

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
            if self._recipe.crop_mode == "blob":  # given a size, OpenCV would work out a factor for each side
                factor = _blob_factor(self._recipe, *bgr.shape[:2])
                resized = self._cv2.resize(bgr, None, fx=factor, fy=factor, interpolation=self._filter)
            else:
                resized = self._cv2.resize(bgr, (columns.resized, rows.resized), interpolation=self._filter)
            crop = resized[rows.first :, columns.first :][: rows.kept, : columns.kept]
            self._normalise(crop, self._tensor.picture_area(row, placement))
            self._tensor.finish(row, placement)
        return geometry

    def _normalise(self, bgr: NDArray[np.uint8], area: NDArray[Any]) -> None:
        """Do as `TensorFormat.store` does, in a third of its time."""
        levels = self._cv2.split(bgr)[::-1]
        for plane, table, colour in zip(area, self._tensor.table, self._tensor.colours, strict=True):
            bits = f"i{table.itemsize}"  # since OpenCV looks up no float16
            if plane.strides[1] == plane.itemsize:
                self._cv2.LUT(levels[colour % len(levels)], table.view(bits), plane.view(bits))
            else:
                plane.view(bits)[...] = self._cv2.LUT(levels[colour % len(levels)], table.view(bits))

    def _decode(self, record: Record) -> tuple[NDArray[np.uint8], Placement]:
        data = read_source(self._root, record)
        if not self._uses_simplejpeg or (bgr := self._with_simplejpeg(data)) is None:
            # OpenCV passes half a JPEG, and has far higher limits.
            if not is_intact_plain_png(data):
                decoded_size(data, "ignore", self._inspect)
            bgr = self._imdecode(data)
        placement = self._place(*bgr.shape[:2])
        require_resizable(placement, "OpenCV")
        return bgr, placement

    def _with_simplejpeg(self, data: bytes) -> NDArray[np.uint8] | None:
        """Decode a sound and ordinary JPEG as OpenCV would. Gives None for any other file."""
        bgr = jpeg.decode_clean(data, as_bgr=True) if data.startswith(jpeg.MAGIC) else None
        if bgr is None or not (exif := jpeg.exif_segments(data)):
            return bgr
        # Libraries read odd EXIF data differently, so OpenCV shows on a tiny picture what it makes of this.
        tiny = self._tiny_jpeg
        stored, shown = self._imdecode(tiny), self._imdecode(tiny[:2] + exif + tiny[2:])
        for turn in product((False, True), (None, 1, 0, -1)):
            if np.array_equal(self._turned(stored, *turn), shown):
                return self._turned(bgr, *turn)
        return None

    def _turned(self, pixels: NDArray[np.uint8], transposed: bool, flip: int | None) -> NDArray[np.uint8]:
        if transposed:
            pixels = self._cv2.transpose(pixels)
        if flip is not None:
            pixels = self._cv2.flip(pixels, flip)
        return pixels

    def _imdecode(self, data: bytes) -> NDArray[np.uint8]:
        try:
            bgr = self._cv2.imdecode(np.frombuffer(jpeg.with_end_marker(data), np.uint8), self._flags)
        except self._cv2.error:
            bgr = None
        if bgr is None:
            raise BrokenSampleError("unreadable", "OpenCV cannot read it: convert it to PNG or JPEG")
        return np.asarray(bgr)


def _blob_factor(recipe: ImageRecipe, height: int, width: int) -> float:
    """Give the factor by which blobFromImage resizes both sides, which it works out in float32."""
    return float(np.float32(max(recipe.size[0] / height, recipe.size[1] / width)))


def _blob_placement(recipe: ImageRecipe, height: int, width: int) -> Placement:
    """Do as `place` does, but let the factor's own rounding decide a side that ends on half a pixel."""
    factor, axes = _blob_factor(recipe, height, width), []
    for source, output in zip((height, width), recipe.size, strict=True):
        resized = round(source * factor)
        axes.append(Axis(source, resized, first=(resized - output) // 2, kept=output, offset=0))
    return Placement(*axes)
