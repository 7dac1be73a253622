"""What bench adds to the model: its latency and its accuracy pass against a bare ONNX Runtime loop."""

import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.photos import photo_folder
from benchmarks.race import Bench, Contender, baseline, binfeed, run_once
from binfeed.core.text import reason_table
from binfeed.verdict.run_folder import read_run

_ROUNDS_EACH = 3  # processes differ by more than the few percent in question, so this needs more rounds
_PHOTOS = 320  # whole batches at each size
_BATCH_SIZES = (1, 16)
_TIME_BUDGET_S = 2


class _Figures(NamedTuple):
    median_ms: float
    samples_per_s: float
    first_output: NDArray[Any]


def run(bench: Bench) -> None:
    model = bench.folder / "resnet18.onnx"
    run_once(
        bench, Contender("export-model", binfeed("export_model", "resnet18", "--untrained", "-o", model))
    )
    against_bare_loop(bench, model, "onnxruntime", "a bare ONNX Runtime loop: ResNet-18", "nchw")


def against_bare_loop(bench: Bench, model: Path, backend: str, rival: str, layout: str) -> None:
    """The figures are taken within each process, so starting it is in none and needs no untimed round."""
    photos, batches = photo_folder(bench, _PHOTOS), bench.folder / f"{layout}-set"
    steps = ("--recipe", "resnet18", "--layout", layout, "--batch-size", 16)
    run_once(
        bench, Contender("preprocess-images", binfeed("preprocess_images", photos, "-o", batches, *steps))
    )
    rows = []
    for size in _BATCH_SIZES:
        bare, ours = [], []
        for _ in range(_ROUNDS_EACH * bench.rounds):
            bare.append(_bare_loop(bench, model, backend, batches, size))
            ours.append(_bench(bench, model, backend, batches, size))
            if not np.array_equal(bare[-1].first_output, ours[-1].first_output):
                raise click.ClickException(f"bench did not give the loop's outputs at batch size {size}.")
        latencies = ([each.median_ms for each in side] for side in (bare, ours))
        rates = ([each.samples_per_s for each in side] for side in (bare, ours))
        rows.append((f"batch {size}, median latency", _ratio("ms", *latencies)))
        rows.append((f"batch {size}, accuracy pass", _ratio("samples/s", *rates)))
    title = f"bench against {rival} on the CPU, {_PHOTOS} photos"
    title += f", {_ROUNDS_EACH * bench.rounds} rounds"
    click.echo(f"\n{title}\n{reason_table(rows)}\n  The same outputs as the loop, on the first batch.")


def _bare_loop(bench: Bench, model: Path, backend: str, batches: Path, size: int) -> _Figures:
    command = baseline(f"{backend}_loop", model, batches, bench.out, size, _PHOTOS, bench.workers)
    run_once(bench, Contender("the bare loop", command))
    with np.load(bench.out / "loop.npz") as saved:
        seconds, first_output = saved["seconds"], saved["first_output"]
    shutil.rmtree(bench.out)
    return _Figures(float(np.median(seconds)) * 1000, _PHOTOS / seconds.sum(), first_output)


def _bench(bench: Bench, model: Path, backend: str, batches: Path, size: int) -> _Figures:
    command = binfeed("bench", batches, "--model", model, "-o", bench.out, "--batch-size", size)
    command += ["--backend", backend, "--device", "cpu", "--time-budget", _TIME_BUDGET_S]
    run_once(bench, Contender("bench", command))
    stored = read_run(bench.out)
    [result], first_output = stored.run.results, np.array(stored.outputs[size][:size])
    shutil.rmtree(bench.out)
    median_ms, pass_s = result.latency_ms.p50 if result.latency_ms else None, result.accuracy_pass_s
    if median_ms is None or pass_s is None:
        raise click.ClickException(f"bench recorded no times at batch size {size}.")
    return _Figures(median_ms, result.samples / pass_s, first_output)


def _ratio(unit: str, bare: Sequence[float], ours: Sequence[float]) -> str:
    """Each round has its own, so that a machine which drifts moves both sides."""
    ratios = [mine / its for its, mine in zip(bare, ours, strict=True)]
    return (
        f"{statistics.median(ratios):6.1%} ({min(ratios):.1%} to {max(ratios):.1%}) of the loop's: "
        f"{statistics.median(ours):.1f} against {statistics.median(bare):.1f} {unit}"
    )
