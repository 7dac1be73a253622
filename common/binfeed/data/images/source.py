"""What the sources of image files share, and the plainest of them: a folder."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import ClassVar

from binfeed.batches.format import has_boxes, is_placed
from binfeed.batches.producer import Producer
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.execution.cluster.node_requirements import NodeRequirements
from binfeed.core.execution.resources import gc_paused
from binfeed.core.extras import import_cv2
from binfeed.core.sample import TargetFile
from binfeed.data.images.checker import ImageChecker
from binfeed.data.images.decode import decoder_versions
from binfeed.data.images.file import Store
from binfeed.data.images.fit import FittingPictures
from binfeed.data.images.loss import Inspect, loss_check
from binfeed.data.images.opencv import OpenCvProducer
from binfeed.data.images.producer import ImageProducer
from binfeed.data.labels import targets
from binfeed.data.labels.boxes.formats import names_splits
from binfeed.data.labels.dataset import Dataset
from binfeed.data.labels.listed import label_files
from binfeed.data.labels.tree import FileTree, walk_images
from binfeed.data.sources.options import LABEL_FLAGS
from binfeed.data.sources.selection import requirements_of
from binfeed.data.sources.source import Checks, OutputSpec, Production, Source
from binfeed.recipes.recipe import ImageRecipe, Library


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

    @cached_property
    def label_split(self) -> str | None:
        """--split, if the labels say which pictures are in it."""
        labels, split = self.options.labelling.labels, self.options.split
        return split if split and labels and (names_splits(labels) or targets.names_splits(labels)) else None

    def is_honoured(self, flag: str) -> bool:
        return super().is_honoured(flag) or (flag == "--split" and self.label_split is not None)

    def spot_paths(self) -> Sequence[Path]:
        """Choose a few of the files, by which a cluster's node shows that it has the dataset."""
        return requirements_of(self.files.unlabelled()).paths

    @gc_paused()  # it would go over a million records again and again
    def list_samples(self) -> Dataset:
        return label_files(self.files, self.options.labelling, split=self.label_split)

    def default_recipe(self) -> str:
        if self.options.labelling.labels and is_placed(records := self.dataset.records):
            return "yolo" if has_boxes(records) else "plain"
        return "resnet50"

    def usual_batch_size(self) -> int:
        records = self.dataset.records if self.options.labelling.labels else ()
        is_dense = any(isinstance(record.label, TargetFile) for record in records)
        return 1 if is_dense else self.default_batch_size  # one sample's map can take 160 MB

    def production(self, spec: OutputSpec) -> Production:
        assert spec.recipe is not None
        inspect = loss_check(scales_16_bit=spec.recipe.library == "opencv")
        store = (
            FittingPictures(self.store, spec.recipe.exif) if is_placed(self.dataset.records) else self.store
        )
        producer = image_producer(store, spec.recipe, spec.tuned, inspect)
        return recipe_production(spec.recipe, producer, self.spot_paths())

    def checks(self) -> Checks:
        """Check the files, even where their labels are unsure or shards are absent."""
        labelling, files, layout_fault = self.options.labelling, self.files, None
        try:
            dataset = self.dataset
        except BinfeedError as error:
            if isinstance(error, UsageError) or labelling.labels or isinstance(labelling.class_map, Path):
                raise
            dataset, layout_fault = files.unlabelled(), str(error)
        checker = ImageChecker(self.store, loss_check())
        needs = NodeRequirements(self.spot_paths(), decoder_versions)
        return Checks(dataset=dataset, checker=checker, layout_fault=layout_fault, needs=needs)


class ImageFolder(ImageFiles):
    kind = "a folder of images"

    def claims(self) -> bool:
        return os.path.isdir(self.path)

    def find_files(self) -> FileTree:
        return walk_images(self.path)


def image_producer(
    root: Store, recipe: ImageRecipe, tuned: bool | None, inspect: Inspect | None = None
) -> ImageProducer:
    """Make the producer that follows `recipe` with its own library. `inspect` may refuse a picture."""
    kind = OpenCvProducer if recipe.library == "opencv" else ImageProducer
    return kind(root, recipe, inspect, tuned)


def library_versions(library: Library) -> dict[str, str]:
    """Give the versions of the packages that could change the bytes of a recipe with this library."""
    if library == "opencv":
        return {"opencv": str(import_cv2("An OpenCV recipe").__version__)}
    if library == "torchvision":
        return decoder_versions() | {name: version(name) for name in ("torch", "torchvision")}
    return decoder_versions()


def recipe_production(recipe: ImageRecipe, producer: Producer, paths: Sequence[Path] = ()) -> Production:
    """Describe what a `producer` that follows `recipe` makes. A cluster's nodes must see the `paths`."""
    return Production(
        producer=producer,
        sample_shape=recipe.sample_shape,
        dtype=recipe.dtype,
        layout=recipe.layout,
        recipe=recipe.to_json(),
        versions=library_versions(recipe.library),
        needs=NodeRequirements(paths, partial(library_versions, recipe.library)),
    )
