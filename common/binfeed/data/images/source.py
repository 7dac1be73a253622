"""What the sources of image files share, and the plainest of them: a folder."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from binfeed.batches.producer import Producer
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.execution.cluster.node_requirements import NodeRequirements
from binfeed.core.execution.resources import gc_paused
from binfeed.data.images.checker import ImageChecker
from binfeed.data.images.decode import decoder_versions
from binfeed.data.images.file import Store
from binfeed.data.images.loss import Inspect, loss_check
from binfeed.data.images.opencv import OpenCvProducer, opencv_versions
from binfeed.data.images.producer import ImageProducer
from binfeed.data.images.torchvision import TorchvisionProducer, torchvision_versions
from binfeed.data.labels.dataset import Dataset
from binfeed.data.labels.listed import label_files
from binfeed.data.labels.tree import FileTree, walk_images
from binfeed.data.sources.options import LABEL_FLAGS
from binfeed.data.sources.selection import requirements_of
from binfeed.data.sources.source import Checks, Production, Source, Wanted
from binfeed.recipes.recipe import ImageRecipe


class ImageFiles(Source):
    """A source whose samples are image files, wherever their bytes lie."""

    honours: ClassVar[Sequence[str]] = LABEL_FLAGS

    @abstractmethod
    def find_files(self) -> FileTree:
        """List the files, without labels."""

    @cached_property
    def files(self) -> FileTree:
        with gc_paused():
            return self.find_files()

    @property
    def store(self) -> Store:
        """What `read_source` takes the samples' bytes from."""
        return self.path

    def needs(self, versions: Callable[[], Mapping[str, str]]) -> NodeRequirements:
        """What a cluster's node needs to read the files."""
        return requirements_of(self.files.unlabelled(), versions)

    @gc_paused()  # it would go over a million records again and again
    def list_samples(self) -> Dataset:
        return label_files(self.files, self.options.labelling)

    def default_recipe(self) -> str:
        return "resnet50"

    def production(self, wanted: Wanted) -> Production:
        assert wanted.recipe is not None
        inspect = loss_check(scales_16_bit=wanted.recipe.library == "opencv")
        producer = image_producer(self.store, wanted.recipe, wanted.tuned, inspect)
        return recipe_production(wanted.recipe, producer, self.needs(library_versions(wanted.recipe)))

    def checks(self) -> Checks:
        """Unsure labels or absent shards do not keep the files from being checked."""
        labelling, files, layout_fault = self.options.labelling, self.files, None
        try:
            dataset = self.dataset
        except BinfeedError as error:
            if isinstance(error, UsageError) or labelling.labels or isinstance(labelling.class_map, Path):
                raise
            dataset, layout_fault = files.unlabelled(), str(error)
        checker, needs = ImageChecker(self.store, loss_check()), self.needs(decoder_versions)
        return Checks(dataset=dataset, checker=checker, layout_fault=layout_fault, needs=needs)


class ImageFolder(ImageFiles):
    kind = "a folder of images"

    def claims(self) -> bool:
        return os.path.isdir(self.path)

    def find_files(self) -> FileTree:
        return walk_images(self.path)


RecipeProducer = ImageProducer | OpenCvProducer | TorchvisionProducer


def image_producer(
    root: Store, recipe: ImageRecipe, tuned: bool | None, inspect: Inspect | None = None
) -> RecipeProducer:
    """The producer that follows `recipe` with the library that it names. `inspect` may refuse a picture."""
    if recipe.library == "opencv":
        return OpenCvProducer(root, recipe, inspect)
    if recipe.library == "torchvision":
        return TorchvisionProducer(root, recipe, inspect)
    return ImageProducer(root, recipe, inspect, tuned=tuned)


def library_versions(recipe: ImageRecipe) -> Callable[[], Mapping[str, str]]:
    """A function that gives the versions of the libraries that decide the recipe's bytes."""
    others = {"opencv": opencv_versions, "torchvision": torchvision_versions}
    return others.get(recipe.library, decoder_versions)


def recipe_production(recipe: ImageRecipe, producer: Producer, needs: NodeRequirements) -> Production:
    """The production of a `producer` that follows `recipe`."""
    return Production(
        producer=producer,
        sample_shape=recipe.sample_shape,
        dtype=recipe.dtype,
        layout=recipe.layout,
        recipe=recipe.to_json(),
        versions=library_versions(recipe)(),
        needs=needs,
    )


def image_checks(dataset: Dataset) -> Checks:
    """The checks of a dataset whose samples are image files, which OpenCV will decode."""
    needs = requirements_of(dataset, decoder_versions)
    checker = ImageChecker(dataset.root, loss_check(scales_16_bit=True))
    return Checks(dataset=dataset, checker=checker, needs=needs)
