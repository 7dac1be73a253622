"""bench's latency on OpenVINO against that of OpenVINO's own benchmark_app."""

import json
import os
import shutil
import statistics
import sys
from pathlib import Path

import click

from benchmarks.photos import photo_folder
from benchmarks.race import Bench, Contender, binfeed, run_once
from binfeed.core.extras import require_extra
from binfeed.verdict.run_folder import read_run

_BATCH_SIZE = 1
_SECONDS = 2
_LARGEST_GAP = 0.15


def run(bench: Bench) -> None:
    """Both time one call after another, in float32, on a fixed shape, with the hint for latency."""
    require_extra("openvino", "This benchmark")
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
    model, batches = bench.folder / "resnet18.onnx", bench.folder / "openvino-set"
    if not model.exists():
        run_once(bench, Contender("export", binfeed("export_model", "resnet18", "--untrained", "-o", model)))
    making = binfeed("preprocess_images", photo_folder(bench, 8), "-o", batches, "--recipe", "resnet18")
    run_once(bench, Contender("preprocess", making))
    rounds = [(_benchmark_app(bench, model), _bench(bench, model, batches)) for _ in range(bench.rounds)]
    ratios = [ours / theirs for theirs, ours in rounds]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    click.echo(
        f"\nbench against benchmark_app: ResNet-18 on OpenVINO's CPU device, batch {_BATCH_SIZE}\n"
        f"  median latency  {statistics.median(ratios):.1%} ({min(ratios):.1%} to {max(ratios):.1%}) of "
        f"benchmark_app's: {ours:.1f} against {theirs:.1f} ms"
    )
    if min(ratios) > 1 + _LARGEST_GAP or max(ratios) < 1 - _LARGEST_GAP:
        raise click.ClickException(f"The two differ by more than {_LARGEST_GAP:.0%} in every round.")


def _benchmark_app(bench: Bench, model: Path) -> float:
    bench.out.mkdir()
    command: list[object] = [sys.executable, "-c", "from openvino.tools.benchmark.main import main; main()"]
    command += ["-m", model, "-d", "CPU", "-shape", f"[{_BATCH_SIZE},3,224,224]", "-t", _SECONDS]
    command += ["-api", "sync", "-hint", "latency", "-infer_precision", "f32"]
    command += ["-report_type", "no_counters", "-report_folder", bench.out, "-json_stats"]
    run_once(bench, Contender("benchmark_app", command))
    report = json.loads((bench.out / "benchmark_report.json").read_text())
    shutil.rmtree(bench.out)
    return float(report["execution_results"]["latency (ms)"])


def _bench(bench: Bench, model: Path, batches: Path) -> float:
    command = binfeed("bench", batches, "--model", model, "-o", bench.out, "--batch-size", _BATCH_SIZE)
    run_once(bench, Contender("bench", [*command, "--backend", "openvino", "--time-budget", _SECONDS]))
    [result] = read_run(bench.out).run.results
    shutil.rmtree(bench.out)
    if result.latency_ms is None or result.latency_ms.p50 is None:
        raise click.ClickException("bench recorded no latency.")
    return result.latency_ms.p50
