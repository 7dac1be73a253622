"""What a run records, as report.json holds it."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from binfeed.backends.devices import Device
from binfeed.batches.reader import BatchSet, finished_manifest
from binfeed.core.text import byte_size


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    sha256: str | None
    untrained: bool


@dataclass(frozen=True, kw_only=True)
class SetInfo:
    """`subset` says in words how --limit or --per-class chose the samples."""

    path: str
    identity: str
    samples: int
    skipped: int
    demo: bool
    recipe: dict[str, Any]
    subset: str | None = None


@dataclass(frozen=True, kw_only=True)
class Latency:
    """Milliseconds a call. A percentile is None when there were too few calls to support it."""

    p50: float | None
    p90: float | None
    p99: float | None
    mean: float
    min: float
    max: float
    calls: int
    unstable: bool


@dataclass(frozen=True, kw_only=True)
class Spread:
    median: float
    mean: float
    min: float
    max: float


@dataclass(frozen=True, kw_only=True)
class GpuTimes:
    """Milliseconds a batch. `enqueue_ms` is the host's time in the launch; device events give the rest."""

    enqueue_ms: Spread
    h2d_ms: Spread
    compute_ms: Spread
    d2h_ms: Spread
    cuda_graph: bool


@dataclass(frozen=True, kw_only=True)
class Result:
    """One batch size. Accuracies are fractions, and throughput is samples a second. None: not measured.

    An interval is Wilson's 95% one, as [low, high]. `accuracy_pass_s` is the time to read, run and save
    every sample.
    """

    batch_size: int
    samples: int
    top1: float | None
    top5: float | None
    throughput: float | None
    latency_ms: Latency | None
    gpu: GpuTimes | None = None
    mean_class_accuracy: float | None = None
    top1_interval: list[float] | None = None
    top5_interval: list[float] | None = None
    accuracy_pass_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """`label_offset` is the output column of label 0, and `mismatches` are those let through."""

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


def set_facts(batch_set: BatchSet) -> SetInfo:
    subset = finished_manifest(batch_set.path).contents.settings.subset
    return SetInfo(
        path=str(batch_set.path),
        identity=batch_set.identity,
        samples=batch_set.sample_count,
        skipped=len(batch_set.skipped),
        demo=batch_set.demo,
        recipe=dict(batch_set.recipe),
        subset=None if subset is None else str(subset),
    )


def machine_facts() -> dict[str, str]:
    """No host or user name: a report is for handing over."""
    facts = {"system": platform.platform(), "cpu": Device().hardware_name()}
    with suppress(OSError, ValueError):
        facts["memory"] = byte_size(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return facts
