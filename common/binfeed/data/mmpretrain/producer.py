"""Fills a batch's rows from image files, as an mmpretrain config's own pipeline would."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError
from binfeed.core.text import tensor_type
from binfeed.data.images import jpeg
from binfeed.data.images.decode import decoded_size
from binfeed.data.images.file import read_source
from binfeed.data.images.loss import loss_check
from binfeed.recipes.openmmlab.image_pipeline import MmpretrainPipeline
from binfeed.recipes.placement import place, require_resizable
from binfeed.recipes.recipe import ImageRecipe


class MmpretrainProducer:
    """Fills a batch's rows from image files, through an `MmpretrainPipeline`."""

    def __init__(self, root: Path, pipeline: MmpretrainPipeline) -> None:
        self._root = root
        self._pipeline = pipeline
        self._inspect = loss_check(
            scales_16_bit=getattr(pipeline.loader, "imdecode_backend", None) != "pillow"
        )
        side = max(pipeline.sample_shape[1:])
        self._rough_recipe = ImageRecipe(name="", size=(side, side))  # tells what is too thin

    def prepare(self, sample_count: int) -> None:
        """There is nothing to load."""

    def check(self, record: Record) -> None:
        self._render(record)

    def fill(self, record: Record, row: NDArray[Any]) -> None:
        row[...] = self._render(record)

    def _decode(self, data: bytes) -> NDArray[Any]:
        """Decode a file's bytes as the pipeline's loader would. Raises BrokenSampleError."""
        import mmcv

        # OpenCV passes damaged JPEGs, and has far higher limits.
        height, width = decoded_size(data, "ignore", self._inspect)
        require_resizable(place(self._rough_recipe, height, width), "mmpretrain")
        data = jpeg.with_end_marker(data)
        backend = self._pipeline.loader.imdecode_backend
        try:
            pixels: NDArray[Any] | None = mmcv.imfrombytes(
                data, self._pipeline.loader.color_type, backend=backend
            )
        except MemoryError:
            raise
        except Exception:  # each backend has errors of its own
            pixels = None
        if pixels is None:
            raise BrokenSampleError(
                "unreadable", f"mmcv's {backend} backend cannot read it: convert it to PNG or JPEG"
            )
        return pixels

    def _render(self, record: Record) -> NDArray[np.float32]:
        pixels = self._decode(read_source(self._root, record))
        tensor = self._pipeline.render(pixels, str(self._root / record.source))
        if tensor.shape != (expected := self._pipeline.sample_shape):
            shapes = f"{tensor_type('', tensor.shape)}, not {tensor_type('', expected)}"
            raise BrokenSampleError("unreadable", f"the pipeline makes it {shapes}")
        return tensor
