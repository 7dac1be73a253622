"""A folder of images as a source, labelled by its class folders or by a list."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from binfeed.batches.producer import Producer
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.progress import warn
from binfeed.execution.cluster.node_requirements import NodeRequirements
from binfeed.images.checker import ImageChecker
from binfeed.images.decode import decoder_versions
from binfeed.images.opencv import OpenCvProducer, opencv_versions
from binfeed.images.producer import ImageProducer
from binfeed.images.torchvision import TorchvisionProducer, torchvision_versions
from binfeed.labels.dataset import Dataset
from binfeed.labels.listing import list_images
from binfeed.labels.tree import walk_images
from binfeed.recipes.recipe import ImageRecipe
from binfeed.sources.options import LABEL_FLAGS
from binfeed.sources.selection import requirements_of
from binfeed.sources.source import Checks, Production, Source, Wanted


class ImageFolder(Source):
    kind = "a folder of images"
    honours = LABEL_FLAGS

    def claims(self) -> bool:
        return os.path.isdir(self.path)

    def list_samples(self) -> Dataset:
        return list_images(self.path, self.options.labelling, collect_faults=True)

    def default_recipe(self) -> str:
        return "resnet50"

    def production(self, wanted: Wanted) -> Production:
        assert wanted.recipe is not None
        producer = image_producer(self.path, wanted.recipe, wanted.tuned)
        needs = requirements_of(self.dataset, library_versions(wanted.recipe))
        return recipe_production(wanted.recipe, producer, needs)

    def checks(self) -> Checks:
        """Class folders that give no labels do not keep the files from being checked."""
        labelling = self.options.labelling
        try:
            return image_checks(self.dataset)
        except BinfeedError as error:
            if isinstance(error, UsageError) or labelling.labels or isinstance(labelling.class_map, Path):
                raise
            layout_fault = str(error)
        tree = walk_images(self.path)
        warn(
            "The folders give no sure labels, as the summary will explain. "
            "The files are checked all the same."
        )
        return image_checks(Dataset(self.path, tree.files, (), tree.ignored, tree.demo), layout_fault)


RecipeProducer = ImageProducer | OpenCvProducer | TorchvisionProducer


def image_producer(root: Path, recipe: ImageRecipe, tuned: bool | None) -> RecipeProducer:
    """The producer that follows `recipe` with the library that it names."""
    if recipe.library == "opencv":
        return OpenCvProducer(root, recipe)
    if recipe.library == "torchvision":
        return TorchvisionProducer(root, recipe)
    return ImageProducer(root, recipe, tuned=tuned)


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


def image_checks(dataset: Dataset, layout_fault: str | None = None) -> Checks:
    """The checks of a dataset whose samples are image files."""
    needs = requirements_of(dataset, decoder_versions)
    return Checks(dataset=dataset, checker=ImageChecker(dataset.root), layout_fault=layout_fault, needs=needs)
