"""What every kind of dataset offers to preprocess, verify, bench and validate."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from binfeed.batches.format import Record, Tail
from binfeed.batches.plan import Naming
from binfeed.batches.producer import Producer
from binfeed.core.doubts import Caveat, gathering_caveats
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.execution.cluster.node_requirements import NO_REQUIREMENTS, NodeRequirements
from binfeed.core.execution.threads import UnitRunner, run_in_threads
from binfeed.data.labels.dataset import Dataset
from binfeed.data.labels.tree import IMAGE_SUFFIXES
from binfeed.data.sources.options import NO_OPTIONS, SourceOptions
from binfeed.recipes.recipe import ImageRecipe

EXCLUDE_THEM = "Fix them, or leave them out of a batch set by giving their list to --exclude."


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """Which samples a source is to turn into tensors, and how.

    `recipe` is None only for a source without a default one. `tuned` forces the fast path or the plain one.
    """

    records: Sequence[Record]
    recipe: ImageRecipe | None
    tuned: bool | None
    naming: Naming


@dataclass(frozen=True, kw_only=True)
class Production:
    """A producer, the tensors that it makes, and how to run it.

    `recipe` and `versions` are stored in the set. `needs` are for a cluster's nodes.
    `method` is a sentence for the summary, where there was a choice of how to make the tensors.
    """

    producer: Producer
    sample_shape: tuple[int, ...]
    dtype: str
    layout: str
    recipe: Mapping[str, Any]
    versions: Mapping[str, str]
    needs: NodeRequirements = NO_REQUIREMENTS
    run: UnitRunner = run_in_threads
    method: str | None = None


class Finding(NamedTuple):
    """A fault or a notice about one sample. `kind` is a word for programs, and `reason` is for people."""

    source: str
    kind: str
    reason: str


class Notice(NamedTuple):
    """Something legal but unexpected. `kind` is a word for programs, and `reason` is for people."""

    kind: str
    reason: str


class CheckResult(NamedTuple):
    """What was learnt of a usable sample. Equal digests mean equal bytes, and None is never equal."""

    digest: bytes | None = None
    notices: Sequence[Notice] = ()


class Checker(Protocol):
    """Checks one sample at a time. It can be pickled, and is called from several threads at once."""

    def check(self, record: Record) -> CheckResult:
        """Read the sample once. Raises BrokenSampleError."""


@dataclass(frozen=True, kw_only=True)
class Checks:
    """A checker, the samples to give it, and how to run it.

    `way_out` tells what to do about broken samples, and `layout_fault` why the samples have no labels.
    `chunk_records` samples make one unit of work, which may take `worker_bytes` of memory.
    """

    dataset: Dataset
    checker: Checker
    way_out: str = EXCLUDE_THEM
    notes: Sequence[Finding] = ()
    layout_fault: str | None = None
    chunk_records: int = 16
    worker_bytes: int = 0
    needs: NodeRequirements = NO_REQUIREMENTS
    run: UnitRunner = run_in_threads


class Source(ABC):
    """One kind of dataset. A new kind is a subclass, and its line in `commands.sources.SOURCES`.

    Making one reads nothing. `only_checking` is verify-dataset's view of it: where the options leave the
    part open, that is the part to check rather than the part to evaluate a model on.
    """

    kind: ClassVar[str]
    """What the target is, to follow "X is": "a folder of images"."""
    honours: ClassVar[Sequence[str]] = ()
    """The flags of `SourceOptions` that have an effect on it."""
    instead: ClassVar[str] = "Leave that out."
    """The advice for any other flag."""
    command: ClassVar[str] = "preprocess-images"
    unit: ClassVar[str] = "image"
    suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES
    default_batch_size: ClassVar[int] = 16
    default_tail: ClassVar[Tail] = "pad"
    decodes_to_plan: ClassVar[bool] = False
    """Whether `production` must decode samples to learn the tensors' shape, which is slow."""

    def __init__(
        self, target: str | Path | None, options: SourceOptions = NO_OPTIONS, *, only_checking: bool = False
    ) -> None:
        self.target = None if target is None else Path(target)
        self.name = options.config or str(target)
        self.options = options
        self.only_checking = only_checking
        self.caveats: list[Caveat] = []

    @abstractmethod
    def claims(self) -> bool:
        """Whether the target is of this kind. It should be quick, and say nothing."""

    @abstractmethod
    def list_samples(self) -> Dataset:
        """List and label the samples. Faults of single entries are in the result; others are raised."""

    @abstractmethod
    def checks(self) -> Checks:
        """Say how to find the broken samples."""

    def production(self, spec: OutputSpec) -> Production:
        """Say how to make the tensors."""
        raise BinfeedError(f"{self.name} is {self.kind}, which can only be checked.")

    def default_recipe(self) -> str | None:
        """Name the recipe to use if none is given, or give None where the source decides every step."""
        return None

    def usual_batch_size(self) -> int:
        """Give the batch size to use if none is given."""
        return self.default_batch_size

    @cached_property
    def dataset(self) -> Dataset:
        """The samples, listed on first use. What that accepted or left out is then in `caveats`."""
        with gathering_caveats() as self.caveats:
            return self.list_samples()

    @property
    def path(self) -> Path:
        """The target, which only a config may lack."""
        assert self.target is not None
        return self.target

    @property
    def noun(self) -> str:
        """What a summary calls one sample. It may say more than `unit`: "CIFAR-10 test image"."""
        return self.unit

    @property
    def label_file(self) -> Path | None:
        """The file to blame for the faults in `dataset`."""
        return self.options.labelling.labels or self.target

    def is_honoured(self, flag: str) -> bool:
        return flag in self.honours

    def refuse_other_flags(self) -> None:
        """Refuse every option that would have no effect on this source."""
        if others := [flag for flag in self.options.given() if not self.is_honoured(flag)]:
            raise UsageError(
                f"{self.name} is {self.kind}, so {' and '.join(others)} would have no effect. {self.instead}"
            )
