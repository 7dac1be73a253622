"""preprocess-volo against a timm loader loop."""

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
    contenders = [
        Contender("timm loader", baseline("timm_loader", source, bench.out, _BATCH_SIZE, bench.workers)),
        Contender("binfeed", ours),
        Contender("binfeed, first run", ours, fresh_cache=True),
    ]
    outputs: dict[str, Mapping[str, str]] = {}
    race(bench, contenders, lambda contender: outputs.update({contender.name: checksums(bench.out)}))
    print_table(f"{_PHOTOS:,} photos to float32 batches of {_BATCH_SIZE}", contenders)
    require_same_bytes(outputs)
