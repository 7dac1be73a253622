"""What a run records, as report.json holds it."""

import platform
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from typing import Any

from binfeed.batches.reader import BatchSet
from binfeed.batches.stream import StreamedSet
from binfeed.core.decoding import Decoding
from binfeed.core.doubts import Caveat
from binfeed.core.speed import GpuTimes, Latency, TimedBy, UnderLoad
from binfeed.recipes.recipe import Recipe
from binfeed.verdict.tasks.figures import ClassAccuracy, Figure


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    sha256: str | None
    untrained: bool
    bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class SetInfo:
    """The batch set of a run. `subset` says in words how --limit or --per-class chose the samples.

    Where the set was `streamed`, `path` is its dataset, and that holds the options that it was read with.
    """

    path: str
    identity: str
    samples: int
    skipped: int
    demo: bool
    recipe: dict[str, Any]
    subset: str | None = None
    streamed: dict[str, Any] | None = None
    picture_size: tuple[int, int] | None = None

    @cached_property
    def parsed_recipe(self) -> Recipe | None:
        return Recipe.from_json(self.recipe)

    @property
    def is_video(self) -> bool:
        return self.parsed_recipe is not None and self.parsed_recipe.is_video


@dataclass(frozen=True, kw_only=True)
class OutputInfo:
    """A stored output. `shape` is one sample's, and `metric` is the task that reads it.

    One that is `reduced` holds each pixel's class in place of the model's own values.
    """

    name: str
    shape: list[int]
    dtype: str
    metric: str
    reduced: bool = False


@dataclass(frozen=True, kw_only=True)
class Result:
    """One batch size. `figures` are the task's, by name, and throughput is samples a second.

    `accuracy_pass_s` is the time to read, run and save every sample. None: not measured.
    """

    batch_size: int
    samples: int
    figures: dict[str, Figure] = field(default_factory=dict)
    throughput: float | None = None
    latency_ms: Latency | None = None
    gpu: GpuTimes | None = None
    accuracy_pass_s: float | None = None
    worst_classes: list[ClassAccuracy] = field(default_factory=list)
    under_load: UnderLoad | None = None


@dataclass(frozen=True)
class Looks:
    """After how many samples a run was to be judged, in the order that `seed` gives. The last is of all."""

    counts: list[int]
    seed: int


@dataclass(frozen=True, kw_only=True)
class Run:
    """One model on one batch set, at one or more batch sizes.

    `label_offset` is the output column of label 0, and `mismatches` are those let through. `outputs`
    has the main one first. `label_fault` is a mistake in the labels that the predictions point to.
    Unless it was `timed_by` binfeed, `machine` is only where it was scored.
    `inputs_key` tells apart runs whose data and model have the same names in other folders.
    The `task` is stated by --task or by the model, or else follows from the labels. `class_names` are the
    model's, where the labels were renumbered by them. `doubts` withhold the accuracy, and `caveats` were
    accepted or left out. `calibrated_samples` of the set's also calibrated the model, and
    `conflicting_samples` have an earlier one's tensor under another label. `unstored_outputs` have no row of
    a fixed shape for each sample. The speed of an `emulated` precision is not that precision's.
    With `decoding`, the main output is the predictions that were decoded from the model's own.
    A run with `looks` could stop at any of them, and one of several `candidates` shares their risk.
    """

    model: ModelInfo
    backend: str
    device: str
    device_name: str
    precision: str
    versions: dict[str, str]
    batch_set: SetInfo
    command: str
    created: str
    results: list[Result]
    no_accuracy_reason: str | None = None
    label_offset: int = 0
    mismatches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    machine: dict[str, str] = field(default_factory=dict)
    outputs: list[OutputInfo] = field(default_factory=list)
    label_fault: str | None = None
    timed_by: TimedBy = "binfeed"
    time_budget_s: float | None = None
    inputs_key: str | None = None
    task: str | None = None
    task_is_stated: bool = False
    class_names: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    caveats: list[Caveat] = field(default_factory=list)
    calibrated_samples: int = 0
    conflicting_samples: int = 0
    unstored_outputs: list[str] = field(default_factory=list)
    emulated: bool = False
    decoding: Decoding | None = None
    output_range: tuple[float, float] | None = None
    looks: Looks | None = None
    candidates: int = 1

    @property
    def stopped_early(self) -> bool:
        return self.looks is not None and self.batch_set.samples < self.looks.counts[-1]


def set_info(batch_set: BatchSet) -> SetInfo:
    return SetInfo(
        path=str(batch_set.path),
        identity=batch_set.identity,
        samples=batch_set.sample_count,
        skipped=len(batch_set.skipped),
        demo=batch_set.demo,
        recipe=dict(batch_set.recipe),
        subset=None if batch_set.subset is None else str(batch_set.subset),
        streamed=batch_set.origin if isinstance(batch_set, StreamedSet) else None,
        picture_size=batch_set.picture_size,
    )


def software_versions(*libraries: str) -> dict[str, str]:
    versions = {"binfeed": version("binfeed"), "python": platform.python_version()}
    return versions | {library: version(library) for library in libraries}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
