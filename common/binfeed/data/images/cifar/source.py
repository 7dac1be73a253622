"""CIFAR-10, CIFAR-100 or a subset of one as a source, from a folder or a tar archive."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import Record, new_checksum
from binfeed.core.doubts import DoubtError
from binfeed.core.progress import note
from binfeed.core.sample import Geometry
from binfeed.data.images.cifar.archive import cifar_split, is_cifar
from binfeed.data.images.cifar.contents import SIDE
from binfeed.data.images.cifar.reader import Cifar, CifarImages, dataset_name, read_cifar
from binfeed.data.images.producer import ImageProducer
from binfeed.data.images.source import image_producer, recipe_production
from binfeed.data.labels.dataset import Dataset
from binfeed.data.sources.source import EXCLUDE_THEM, CheckResult, Checks, OutputSpec, Production, Source
from binfeed.recipes.catalog import cifar_recipe_name
from binfeed.recipes.placement import Axis, geometry_of, place
from binfeed.recipes.recipe import ImageRecipe
from binfeed.recipes.tensor import TensorFormat

_UNTOUCHED = Axis(SIDE, SIDE, first=0, kept=SIDE, offset=0)


class CifarSource(Source):
    kind = "CIFAR"
    honours = ("--split", "--cifar-labels")

    def claims(self) -> bool:
        return is_cifar(self.path)

    @cached_property
    def _cifar(self) -> Cifar:
        """The test split by default, and both for checking, which alone goes on past a broken file."""
        split, labels = cifar_split(self.options.split), self.options.cifar_labels
        if self.only_checking:
            return read_cifar(self.path, split, labels, prefer=None, collect_faults=True)
        cifar = read_cifar(self.path, split, labels, prefer="test")
        if split is None and len({member.split for member in cifar.archive.data}) > 1:
            note(
                f"The test split of {cifar.name} is used. "
                "preprocess-images, bench and validate take the other with --split train."
            )
        return cifar

    @property
    def noun(self) -> str:
        return self._cifar.noun

    def list_samples(self) -> Dataset:
        self._cifar.require_whole()
        return self._cifar.dataset()

    def default_recipe(self) -> str:
        return cifar_recipe_name(dataset_name(self.path))

    def production(self, spec: OutputSpec) -> Production:
        recipe = spec.recipe
        assert recipe is not None
        resizing = image_producer(self.path, recipe, spec.tuned)
        # The pixels travel with the producer, so a cluster's nodes need no files.
        return recipe_production(recipe, CifarProducer(self._cifar.images(), recipe, resizing))

    def checks(self) -> Checks:
        try:
            dataset, layout_fault = self.dataset, None
        except DoubtError as error:
            dataset, layout_fault = self._cifar.dataset(), str(error)
        return Checks(
            dataset=dataset,
            layout_fault=layout_fault,
            checker=CifarChecker(self._cifar.images()),
            way_out="Download, copy or write the broken files again." if self._cifar.faults else EXCLUDE_THEM,
            chunk_records=1024,
        )


class CifarProducer:
    """Turns CIFAR's images into tensors, handing them to `resizing` if the recipe resizes or crops."""

    def __init__(self, images: CifarImages, recipe: ImageRecipe, resizing: ImageProducer) -> None:
        self._images = images
        self._tensor = TensorFormat(recipe)
        self._placement = place(recipe, SIDE, SIDE)
        self._geometry = geometry_of(recipe, self._placement, SIDE, SIDE)
        is_untouched = self._placement == (_UNTOUCHED, _UNTOUCHED) and recipe.channels == 3
        self._resizing = None if is_untouched else resizing

    def prepare(self, sample_count: int) -> None:
        if self._resizing:
            self._resizing.prepare(sample_count)

    def check(self, record: Record) -> None:
        """Do nothing, since every file was checked as it was read."""

    def fill(self, record: Record, row: NDArray[Any]) -> Geometry:
        pixels = self._images.planes(record.source).transpose(1, 2, 0)
        if self._resizing:
            return self._resizing.store(np.ascontiguousarray(pixels), row)
        self._tensor.store(pixels, self._tensor.picture_area(row, self._placement))
        return self._geometry


@dataclass(frozen=True)
class CifarChecker:
    """Gives verify-dataset each image's digest, by which it finds duplicates."""

    images: CifarImages

    def check(self, record: Record) -> CheckResult:
        return CheckResult(new_checksum(self.images.planes(record.source).data).digest())
