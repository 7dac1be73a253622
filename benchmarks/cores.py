"""A simulation of 64 cores, with a stand-in for the decoder that waits: one process against several."""

import click

from benchmarks.photos import photo_folder
from benchmarks.race import Bench, Contender, baseline, print_table, race
from benchmarks.stream import free_model

_PHOTOS, _CORES, _WAIT_MS = 2_560, 64, 100
_STEPS = ("--recipe", "volo", "--size", 32, "--class-map", "folders", "--batch-size", 4)


def run(bench: Bench) -> None:
    photos, model = photo_folder(bench, _PHOTOS), free_model(bench.folder / "free32.onnx", side=32)
    stream = ("--model", model, "--backend", "onnxruntime", "--time-budget", 0, "--stream")
    for command, *words in (("preprocess-images",), ("bench", *stream)):
        both = [
            Contender(
                name,
                baseline(
                    "many_cores", _CORES, _WAIT_MS, pools, command, photos, *_STEPS, *words, "-o", bench.out
                ),
            )
            for name, pools in (("one process", "one"), ("several", "several"))
        ]
        race(bench, both, warm_up=[])
        print_table(f"Simulated: {command} on {_CORES} cores, {_PHOTOS:,} photos of {_WAIT_MS} ms each", both)
    click.echo(
        f"  With every core busy from start to end, it would take {_PHOTOS * _WAIT_MS / _CORES / 1000:.1f} s."
    )
