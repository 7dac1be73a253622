"""Run the named benchmarks, or all of them."""

import importlib
import tempfile
from pathlib import Path

import click

from benchmarks.race import Bench
from binfeed.cli.command import Command
from binfeed.core.execution.resources import usable_cores

_BENCHMARKS = (
    "cifar",
    "cores",
    "detections",
    "growth",
    "harness",
    "images",
    "letterbox",
    "litert",
    "maps",
    "openvino",
    "packed",
    "rebatch",
    "stream",
    "verdict",
    "verify",
    "video",
)


@click.command(cls=Command, example="python -m benchmarks --data /data/val images", help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(_BENCHMARKS))
@click.option("--data", type=click.Path(exists=True, path_type=Path), help="Photos in class folders.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Timed runs of each contender.")
@click.option("--work-dir", type=click.Path(path_type=Path), default="out", help="Where scratch files go.")
def main(names: tuple[str, ...], data: Path | None, rounds: int, work_dir: Path) -> None:
    work_dir.mkdir(parents=True, exist_ok=True)
    workers = usable_cores()
    click.echo(f"Whole processes on {workers} cores, in turn: the median of {rounds}, its range, the speed")
    click.echo("against the first row, and the peak memory of the largest process.")
    with tempfile.TemporaryDirectory(prefix="speed-", dir=work_dir) as folder:
        bench = Bench(data and data.absolute(), Path(folder).absolute(), rounds, workers)
        for name in names or _BENCHMARKS:
            importlib.import_module(f"benchmarks.{name}").run(bench)


if __name__ == "__main__":
    main()
