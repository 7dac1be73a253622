"""What device events say of a run, beside the names that trtexec has for the same figures."""

from collections.abc import Iterator, Sequence

from binfeed.evaluate.run import GpuTimes, Result

GPU_HEADINGS = (
    ("batch", "H2D ms", "compute ms", "D2H ms", "enqueue ms", "CUDA graph"),
    ("in trtexec", "H2D Latency", "GPU Compute Time", "D2H Latency", "Enqueue Time", ""),
)
GPU_LEGEND = (
    "These are medians. p50, p90 and p99 are of H2D + compute + D2H: trtexec's Latency, with its copies on.",
    "samples/s is with two batches in flight, from pinned memory: trtexec's Throughput times the batch size.",
)

_ENQUEUE_SHARE = 0.8  # where trtexec warns too


def gpu_medians(gpu: GpuTimes) -> list[float]:
    """In the order of GPU_HEADINGS."""
    return [spread.median for spread in (gpu.h2d_ms, gpu.compute_ms, gpu.d2h_ms, gpu.enqueue_ms)]


def gpu_bounds(results: Sequence[Result]) -> Iterator[str]:
    """Where something other than the GPU's arithmetic may set the throughput."""
    sizes: dict[str, list[str]] = {}
    for result in results:
        if result.gpu:
            h2d, compute, d2h, enqueue = gpu_medians(result.gpu)
            bounds = {
                "copying the input takes at least as long as": h2d >= compute,
                "copying the output takes at least as long as": d2h >= compute,
                f"launching takes over {_ENQUEUE_SHARE:.0%} of the time of": enqueue
                > _ENQUEUE_SHARE * compute,
            }
            for cause in filter(bounds.get, bounds):
                sizes.setdefault(cause, []).append(str(result.batch_size))
    for cause, listed in sizes.items():
        yield f"At batch size {', '.join(listed)}, {cause} computing, and may be what limits the throughput."
