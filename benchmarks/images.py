"""preprocess-volo against a timm loader loop, the fastest inexact loop, and the floor."""

from collections.abc import Mapping

from benchmarks.photos import photo_folder
from benchmarks.race import (
    Bench,
    Contender,
    baseline,
    binfeed,
    checksums,
    print_table,
    race,
    require_same_bytes,
)

_PHOTOS = 5_000
_BATCH_SIZE = 16


def run(bench: Bench) -> None:
    source = photo_folder(bench, _PHOTOS)
    ours = binfeed("preprocess_volo", "--src", source, "--des", bench.out, "--batchsize", _BATCH_SIZE)
    ours += ["--tail", "short"]
    arguments = (source, bench.out, _BATCH_SIZE, bench.workers)
    exact = [
        Contender("timm loader", baseline("timm_loader", *arguments)),
        Contender("binfeed", ours),
        Contender("binfeed, first run", ours, fresh_cache=True),
    ]
    others = [
        Contender("OpenCV loop, other bytes", baseline("opencv_loop", *arguments)),
        Contender("decode, checksum, write", baseline("image_floor", *arguments)),
    ]
    outputs: dict[str, Mapping[str, str]] = {}
    race(bench, exact + others, lambda contender: outputs.update({contender.name: checksums(bench.out)}))
    print_table(f"{_PHOTOS:,} photos to float32 batches of {_BATCH_SIZE}", exact + others)
    require_same_bytes({contender.name: outputs[contender.name] for contender in exact})
