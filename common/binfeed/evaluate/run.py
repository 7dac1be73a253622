"""What a run records. It knows nothing of backends, and docs/runs.md describes it as report.json."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    name: str
    sha256: str | None
    untrained: bool


@dataclass(frozen=True, kw_only=True)
class SetFacts:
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

    model: ModelFacts
    backend: str
    device: str
    device_name: str
    precision: str
    versions: dict[str, str]
    batch_set: SetFacts
    command: str
    created: str
    results: list[Result]
    no_accuracy_reason: str | None = None
    label_offset: int = 0
    mismatches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    machine: dict[str, str] = field(default_factory=dict)
