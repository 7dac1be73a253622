"""preprocess-video against an mmaction2 loader loop, and against the floors."""

import json
import os
import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import av
import click
import numpy as np
from PIL import Image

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

_VIDEOS = 24
_BATCH_SIZE = 2
_SUFFIXES = {".avi", ".mkv", ".mov", ".mp4", ".webm"}
# A title, mmaction2's config, and the number of float32 values that it makes of a video.
_CASES = (
    ("TSN, TenCrop", "tsn/tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb", 250 * 3 * 224 * 224),
    ("R(2+1)D, ThreeCrop", "r2plus1d/r2plus1d_r34_8xb8-8x8x1-180e_kinetics400-rgb", 30 * 3 * 8 * 256 * 256),
)


def run(bench: Bench) -> None:
    if not ((spec := find_spec("mmaction")) and spec.origin and find_spec("decord")):
        click.echo("\nVideo is left out: it needs mmaction2 and decord, which is built for x86-64 only.")
        return
    configs = Path(spec.origin).parent / ".mim" / "configs" / "recognition"
    listing = _video_list(bench)
    one = listing.with_name("one.txt")
    one.write_text(listing.read_text().splitlines()[0] + "\n")
    cases = [(title, configs / f"{name}.py", 4 * values) for title, name, values in _CASES]
    warm_up = _pipelines(bench, cases[0][1], one)
    for title, config, video_bytes in cases:
        _race_config(bench, title, config, listing, video_bytes, warm_up)
        warm_up = []


def _pipelines(bench: Bench, config: Path, listing: Path) -> list[Contender]:
    ours = binfeed("preprocess_video", "--config", config, "--bts", _BATCH_SIZE, "--output_path", bench.out)
    ours += ["--ann-file", listing, "--data-root", listing.parent]
    loop = baseline("mmaction_loop", config, listing, listing.parent, bench.out, _BATCH_SIZE, bench.workers)
    return [Contender("mmaction2 loader", loop, is_slow=True), Contender("binfeed", ours)]


def _race_config(
    bench: Bench, title: str, config: Path, listing: Path, video_bytes: int, warm_up: list[Contender]
) -> None:
    loader, ours = _pipelines(bench, config, listing)
    jobs = bench.folder / "frames.json"
    floor, decoding = (
        Contender(name, baseline("video_floor", jobs, bench.out, size, _BATCH_SIZE, bench.workers))
        for name, size in (("decode, checksum, write", video_bytes), ("decoding alone", 0))
    )
    outputs: dict[str, Mapping[str, str]] = {}

    def inspect(contender: Contender) -> None:
        expected = 0 if contender is decoding else _VIDEOS * video_bytes
        if sum(path.stat().st_size for path in bench.out.glob("*.bin")) != expected:
            raise click.ClickException(f"{contender.name} did not write {expected:,} bytes.")
        if contender in (loader, ours):
            outputs[contender.name] = checksums(bench.out)
        if contender is ours:  # it runs before the floors, which decode the same frames
            jobs.write_text(json.dumps(_sampled_frames(bench.out, listing.parent)))

    contenders = [loader, ours, floor, decoding]
    race(bench, contenders, inspect, warm_up)
    print_table(f"{title}: {_VIDEOS} videos to {_VIDEOS * video_bytes / 1e9:.1f} GB of float32", contenders)
    print_ratios(ours, [loader, floor, decoding])
    require_same_bytes(outputs)


def _sampled_frames(batch_set: Path, root: Path) -> list[tuple[str, list[int]]]:
    samples = map(json.loads, (batch_set / ".binfeed" / "samples.jsonl").read_text().splitlines())
    return [(str(root / sample["source"]), sample["frame_indices"]) for sample in samples]


def _video_list(bench: Bench) -> Path:
    """A list of copies of the videos at hand, which lie beside it."""
    folder = bench.folder / "videos"
    folder.mkdir()
    originals = _given_videos(bench) or [_generated_clip(bench.folder / "generated.mp4")]
    lines = []
    for index in range(_VIDEOS):
        original = originals[index % len(originals)]
        copy = shutil.copyfile(original, folder / f"{index}{original.suffix}")
        lines.append(f"{copy.name} {index}\n")
    click.echo(f"{_VIDEOS} files copied from {len(originals[:_VIDEOS])} in {originals[0].parent}", err=True)
    (folder / "list.txt").write_text("".join(lines))
    return folder / "list.txt"


def _given_videos(bench: Bench) -> list[Path]:
    """Those under --data, or else the tests' own."""
    test_data = os.environ.get("BINFEED_TEST_DATA")
    for folder in (bench.data, Path(test_data, "videos") if test_data else None):
        if folder and (found := [path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES]):
            return sorted(found)
    return []


def _generated_clip(path: Path) -> Path:
    """A drifting texture, with the length and size of a resized Kinetics clip."""
    coarse = np.random.default_rng(0).integers(0, 256, (64, 85, 3), np.uint8)
    texture = np.asarray(Image.fromarray(coarse).resize((340, 256), Image.Resampling.BICUBIC))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=30)
        stream.height, stream.width = texture.shape[:2]
        for number in range(300):
            pixels = np.roll(texture, (number, 2 * number), (0, 1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path
