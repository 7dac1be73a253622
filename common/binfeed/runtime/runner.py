"""What gives a run its outputs and its speed: a session here, or the files of a device elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.doubts import Caveat
from binfeed.core.progress import Remarks
from binfeed.core.publishing import Draft
from binfeed.core.speed import TimedBy
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.backends.session import Arrays, BackendInfo
from binfeed.runtime.backends.timing import Speed
from binfeed.runtime.models.model import Model


@dataclass(frozen=True)
class PendingSet:
    """A set that `make` writes once the model is known to run. It will have `recipe` and `batch_size`."""

    recipe: ImageRecipe
    batch_size: int
    make: Callable[[], BatchSet]


class Runner(ABC):
    """One model's way through one set. `evaluate` calls its methods in the order in which they stand here.

    Attributes:
        info: What ran the model. This and `batch_sizes` are known once it is open.
        calibrated_on: The fingerprints of the samples that calibrated the model.
        took_another_output: Whether an output was named in place of the one that the model's task is for.
        input_files: The names of the set's files, where another tool has read them.
        input_kinds: The kinds of --input that the model is really fed, once it is open.
        mismatches: What --allow-mismatch has let through.
        unstored_outputs: The model's outputs that have no row of a fixed shape for each sample.
    """

    info: BackendInfo
    batch_sizes: Sequence[int] = ()
    model_bytes: int | None = None
    built_files: Sequence[Path] = ()
    timed_by: TimedBy = "binfeed"
    time_budget_s: float | None = None
    took_another_output = False
    input_files: Sequence[str] = ()
    input_kinds: Collection[str] = ()
    mismatches: Sequence[str] = ()
    unstored_outputs: Sequence[str] = ()

    def __init__(self, model: Model, remarks: Remarks) -> None:
        self.model, self.remarks = model, remarks
        self.calibrated_on: Sequence[str] = model.calibrated_on
        self.caveats: list[Caveat] = list(model.caveats)

    def open(self, samples: BatchSet | PendingSet, stack: ExitStack) -> None:  # noqa: B027
        """Load the model, until `stack` is closed."""

    @abstractmethod
    def examples(self, batch_set: BatchSet) -> Arrays:
        """Give one sample's outputs by name, which show their shapes and types before any long pass."""

    def as_fed(self, samples: NDArray[Any]) -> NDArray[Any]:
        """Give the set's tensors in the form in which the model gets them."""
        return samples

    def samples_a_batch(self, batch_size: int) -> int:
        return batch_size

    @abstractmethod
    def outputs(
        self, batches: Iterator[NDArray[Any]], batch_size: int, first: int
    ) -> Generator[Arrays, None, None]:
        """Yield the next samples' rows of each output, until every sample has had its own.

        Args:
            batches: The set's tensors, [samples, ...] in any number at a time. They are read on demand.
            first: The row at which they begin. A run that may stop early comes in several portions.
        """

    @property
    def reused_samples(self) -> int:
        """How many samples have had their outputs from an earlier run."""
        return 0

    def review_pass(self, outputs: Arrays, batch_size: int) -> None:  # noqa: B027
        """Doubt all the samples' `outputs`, the main one first, at the batch size that has just been run."""

    def speed(self, batch_size: int, draft: Draft) -> Speed | None:
        """Give the speed at the batch size that has just been run. Any logs go into `draft`."""
        return None

    def review(self) -> None:  # noqa: B027
        """Remark on the finished run."""

    def flags(self) -> list[str]:
        """Give the words that repeat the choices which this runner has made."""
        return []
