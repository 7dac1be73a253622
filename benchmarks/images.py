"""preprocess-volo against a timm loader loop, the fastest inexact loop, and the floor."""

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
from binfeed.data.images.kernel.machine_code import host_cpu

_PHOTOS = 5_000
_BATCH_SIZE = 16


def run(bench: Bench) -> None:
    ours, first_run, peers = _contenders(bench, _PHOTOS)
    loader, exact = peers[0], [*ours, first_run]
    small, _, small_peers = _contenders(bench, _BATCH_SIZE, "--tuned")
    outputs: dict[str, Mapping[str, str]] = {}

    def inspect(contender: Contender) -> None:
        if contender in (loader, *exact):
            outputs[contender.name] = checksums(bench.out)

    contenders = [loader, *exact, *peers[1:]]
    race(bench, contenders, inspect, warm_up=[*small, *small_peers])
    print_table(f"{_PHOTOS:,} photos to float32 batches of {_BATCH_SIZE}", contenders)
    for each in ours:
        print_ratios(each, peers)
    require_same_bytes(outputs)


def _contenders(bench: Bench, count: int, *flags: str) -> tuple[list[Contender], Contender, list[Contender]]:
    """Give binfeed with each build of the kernel, its first run, and the others."""
    source = photo_folder(bench, count)
    words = ("--src", source, "--des", bench.out, "--batchsize", _BATCH_SIZE, "--tail", "short", *flags)
    ours = [Contender("binfeed", binfeed("preprocess_volo", *words))]
    if "+avx2" in host_cpu()[1].split(","):
        ours.append(Contender("binfeed, kernel for AVX2 alone", baseline("avx2_kernel", *words)))
    arguments = (source, bench.out, _BATCH_SIZE, bench.workers)
    peers = [
        Contender("timm loader", baseline("timm_loader", *arguments), is_slow=True),
        Contender("OpenCV loop, other bytes", baseline("opencv_loop", *arguments)),
        Contender("decode, checksum, write", baseline("image_floor", *arguments)),
    ]
    return ours, Contender("binfeed, first run", ours[0].command, fresh_cache=True, is_slow=True), peers
