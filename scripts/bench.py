"""Measure a model's accuracy and speed on a batch set or a dataset."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.model_options import ANY_MODEL, backend_options, measure_options, model_options, task_option
from binfeed.cli.options import PATH, accept_option, subset_options
from binfeed.cli.source_options import dataset_options


@click.command(
    cls=Command, example="binfeed bench /data/val --model resnet50.a1_in1k --batch-size 1,8,64", help=__doc__
)
@click.argument("source", metavar="SET", type=PATH)
@click.option(
    "--model",
    show_default="the set's own, else resnet50.a1_in1k",
    help=ANY_MODEL,
)
@model_options(recipe=True)
@task_option
@backend_options
@measure_options
@click.option(
    "--scenario",
    type=click.Choice(["single-stream", "multi-stream", "server", "offline"]),
    help="Measure under load too, with MLCommons' LoadGen.",
)
@click.option(
    "--max-latency",
    "max_latency_ms",
    type=float,
    metavar="MS",
    help="For --scenario server: find the highest rate at which 99% of the queries take at most this.",
)
@click.option(
    "-o", "--out", type=PATH, metavar="RUN", show_default="WORK_DIR/runs/NAME", help="The run folder."
)
@click.option("--work-dir", type=PATH, default="out", help="Where runs and a dataset's batches go.")
@dataset_options
@subset_options
@accept_option
def main(source: Path, model: str | None, out: Path | None, work_dir: Path, **options: Any) -> None:
    from binfeed.evaluate.loadgen import LoadOptions
    from binfeed.reports.run import run_summary
    from binfeed.tasks.bench import BenchOptions, bench

    load = LoadOptions(scenario=options.pop("scenario"), max_latency_ms=options.pop("max_latency_ms"))
    benched = bench(source, model, BenchOptions(load=load, **options), out=out, work_dir=work_dir)
    say(run_summary(benched.run, benched.folder))


if __name__ == "__main__":
    main()
