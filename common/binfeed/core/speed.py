"""The figures of a timing, which the runtime measures and a run stores."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from binfeed.core.text import counted

LOG_NAMES = r"loadgen/mlperf_log_(summary|detail)_bs[0-9]+\.txt"
"""LoadGen's logs, which a run keeps."""
UNSTABLE_SHARE = 0.10

TimedBy = Literal["binfeed", "tool", "tool, compute only"]


@dataclass(kw_only=True)
class GpuState:
    """The worst that was seen during a timing. None: the driver does not tell, as on Jetson or under MIG.

    `peak_memory_bytes` is the whole GPU's, as nvidia-smi shows it.
    """

    peak_memory_bytes: int | None = None
    throttled_by: list[str] | None = None
    other_processes: int | None = None

    def disturbances(self) -> Iterator[str]:
        """Say what may have slowed the timing, and what to do about it."""
        if self.throttled_by:
            yield (
                f"the GPU was throttled by {' and '.join(self.throttled_by)}. "
                "See nvidia-smi -q -d PERFORMANCE, and lock its clocks for timings that repeat."
            )
        if self.other_processes:
            others = counted(self.other_processes, "other program")
            yield f"{others} had the GPU too. Time it again when nvidia-smi shows none."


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
    """Milliseconds a batch. `enqueue_ms` is the host's time in the launch, if that was measured.

    If `overlapped`, two batches were in flight from pinned memory, and device events gave the rest. Otherwise
    the host timed each stage to its end. `trtexec` is the command that measures the same.
    """

    enqueue_ms: Spread | None
    h2d_ms: Spread
    compute_ms: Spread
    d2h_ms: Spread
    cuda_graph: bool = False
    overlapped: bool = True
    state: GpuState = field(default_factory=GpuState)
    trtexec: str | None = None

    @property
    def medians(self) -> list[float]:
        """Those of H2D, compute, D2H and enqueue, which is 0 if it was not measured."""
        spreads = self.h2d_ms, self.compute_ms, self.d2h_ms, self.enqueue_ms
        return [spread.median if spread else 0 for spread in spreads]


@dataclass(frozen=True, kw_only=True)
class UnderLoad:
    """LoadGen's figures: samples a second, and the latency at `percentile`, where the scenario has them.

    `valid` is LoadGen's own word on the test, and `fault` says why it is not.
    """

    scenario: str
    valid: bool
    throughput: float | None
    percentile: int | None
    latency_ms: float | None
    max_latency_ms: float | None
    samples: int
    fault: str | None = None
