"""preprocess-images with the recipe yolo against a plain OpenCV loop."""

from collections.abc import Mapping

from benchmarks.photos import photo_folder
from benchmarks.race import (
    Bench,
    Contender,
    baseline,
    binfeed,
    checksums,
    print_ratios,
    print_table,
    race,
    require_same_bytes,
)

_PHOTOS = 1_000
_BATCH_SIZE = 8


def run(bench: Bench) -> None:
    loop, ours = _contenders(bench, _PHOTOS)
    outputs: dict[str, Mapping[str, str]] = {}

    def inspect(contender: Contender) -> None:
        outputs[contender.name] = checksums(bench.out)

    race(bench, [loop, ours], inspect, warm_up=_contenders(bench, _BATCH_SIZE))
    print_table(
        f"{_PHOTOS:,} photos to float32 letterboxes of 640, in batches of {_BATCH_SIZE}", [loop, ours]
    )
    print_ratios(ours, [loop])
    require_same_bytes(outputs)


def _contenders(bench: Bench, count: int) -> list[Contender]:
    source = photo_folder(bench, count)
    flags = ("-o", bench.out, "--recipe", "yolo", "--batch-size", _BATCH_SIZE)
    return [
        Contender("OpenCV loop", baseline("letterbox_loop", source, bench.out, _BATCH_SIZE, bench.workers)),
        Contender("binfeed", binfeed("preprocess_images", source, *flags)),
    ]
