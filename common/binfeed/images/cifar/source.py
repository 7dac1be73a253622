"""CIFAR-10, CIFAR-100 or a subset of one as a source, from a folder or a tar archive."""

from functools import cached_property

from binfeed.core.progress import note
from binfeed.execution.cluster.node_requirements import NodeRequirements
from binfeed.images.cifar.archive import is_cifar
from binfeed.images.cifar.choice import CifarChoice
from binfeed.images.cifar.producer import CifarChecker, CifarProducer
from binfeed.images.cifar.reader import Cifar, dataset_name, read_cifar
from binfeed.images.source import image_producer, library_versions, recipe_production
from binfeed.labels.dataset import Dataset
from binfeed.recipes.catalog import cifar_recipe_name
from binfeed.sources.source import EXCLUDE_THEM, Checks, Production, Source, Wanted


class CifarSource(Source):
    kind = "CIFAR"
    honours = ("--split", "--cifar-labels")

    def claims(self) -> bool:
        return is_cifar(self.path)

    @cached_property
    def _cifar(self) -> Cifar:
        """The test split by default, and both for checking, which alone goes on past a broken file."""
        choice = CifarChoice(split=self.options.split, labels=self.options.cifar_labels)
        if self.only_checking:
            return read_cifar(self.path, choice, prefer=None, collect_faults=True)
        cifar = read_cifar(self.path, choice, prefer="test")
        if choice.split is None and len({member.split for member in cifar.archive.data}) > 1:
            note(
                f"The test split of {cifar.name} is used. "
                "preprocess-images, bench and validate take the other with --split train."
            )
        return cifar

    @property
    def noun(self) -> str:
        return self._cifar.noun

    def list_samples(self) -> Dataset:
        return self._cifar.dataset()

    def default_recipe(self) -> str:
        return cifar_recipe_name(dataset_name(self.path))

    def production(self, wanted: Wanted) -> Production:
        recipe = wanted.recipe
        assert recipe is not None
        producer = CifarProducer(
            self._cifar.images(), recipe, image_producer(self.path, recipe, wanted.tuned)
        )
        # The pixels travel with the producer, so a cluster's nodes need no files.
        return recipe_production(recipe, producer, NodeRequirements(versions=library_versions(recipe)))

    def checks(self) -> Checks:
        return Checks(
            dataset=self.dataset,
            checker=CifarChecker(self._cifar.images()),
            way_out="Download, copy or write the broken files again." if self._cifar.faults else EXCLUDE_THEM,
            chunk_records=1024,
        )
