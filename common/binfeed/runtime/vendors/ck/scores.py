"""A finished CK benchmark as a set and a runner, so that it is scored as any other run is."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from binfeed.batches.format import BatchFile, Contents, Settings
from binfeed.batches.manifest import Manifest
from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.runtime.backends.session import Arrays, BackendInfo
from binfeed.runtime.models.model import Model
from binfeed.runtime.runner import Runner
from binfeed.runtime.vendors.ck.settings import CkSettings


class ListedImages(BatchSet):
    """The images that were run, each once. Only their names and labels are at hand."""

    def __init__(self, settings: CkSettings) -> None:
        self._listed = list({image.entry: image.label for image in settings.images}.items())
        tensors = Settings(
            sample_shape=settings.loading.sample_shape,
            dtype=settings.loading.input_type.name,
            layout="",
            batch_size=1,
            tail="short",
            recipe={},
            class_names=tuple(settings.class_names),
        )
        files = tuple(BatchFile(entry, 1) for entry, _ in self._listed)
        super().__init__(settings.folder, Manifest(Contents(tensors, files, ()), "", ""))

    def _rows_of(self, index: int) -> NDArray[Any]:
        raise BinfeedError("CK's images are not batches.")


class ScoresRunner(Runner):
    """The `scores` that the benchmark has written, by image. They are in the order of the class names."""

    batch_sizes: Sequence[int] = (1,)

    def __init__(self, model: Model, info: BackendInfo, scores: Mapping[str, NDArray[Any]]) -> None:
        super().__init__(replace(model, task=None, class_names=(), calibrated_on=()), Remarks())
        self.info, self._scores = info, list(scores.values())

    def examples(self, batch_set: BatchSet) -> Arrays:
        return {"scores": self._scores[0]}

    def outputs(
        self, batches: Iterator[NDArray[Any]], batch_size: int, first: int
    ) -> Generator[Arrays, None, None]:
        yield from ({"scores": row[None]} for row in self._scores)
