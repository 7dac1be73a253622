"""What bench adds to a TFLite file: its latency and its accuracy pass against a bare LiteRT loop."""

from benchmarks.harness import against_bare_loop
from benchmarks.race import Bench
from benchmarks.tflite import write_small_network


def run(bench: Bench) -> None:
    model = write_small_network(bench.folder / "small.tflite")
    against_bare_loop(bench, model, "litert", "a bare LiteRT loop: seven convolutions", "nhwc")
