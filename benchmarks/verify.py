"""verify-dataset against an mmpretrain LoadImageFromFile loop, and how much damage each one finds."""

import json
import random
import subprocess
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.photos import photo_folder
from benchmarks.race import Bench, Contender, baseline, binfeed, print_table, race

_PHOTOS = 5_000
_DAMAGED_PHOTOS = 1_000
_ZEROED_BYTES = 4096
_LEAST_CAUGHT = 0.95


def run(bench: Bench) -> None:
    source = photo_folder(bench, _PHOTOS)
    contenders = [
        Contender("mmpretrain loop", baseline("mmpretrain_loop", source, bench.workers)),
        Contender("binfeed", _verify(source)),
    ]
    race(bench, contenders)
    print_table(f"{_PHOTOS:,} photos verified", contenders)

    damaged = bench.folder / "zeroed"
    count = _write_damaged(sorted(source.glob("*/*")), damaged)
    theirs = len(_output(bench, baseline("mmpretrain_loop", damaged, bench.workers)).splitlines())
    caught, flagged = _undecodable(bench, damaged), _undecodable(bench, source)
    click.echo(
        f"  Of {count:,} photos with 4 KB zeroed inside, binfeed caught {caught / count:.1%} and the loop "
        f"{theirs / count:.1%}.\n  Of {_PHOTOS:,} intact photos, binfeed flagged {flagged:,}."
    )
    if flagged or caught < _LEAST_CAUGHT * count:
        raise click.ClickException(f"binfeed must catch {_LEAST_CAUGHT:.0%}, and flag no intact photo.")


def _verify(folder: Path) -> list[object]:
    return binfeed("verify_dataset", folder, "--json", "--exit-zero")


def _output(bench: Bench, command: Sequence[object]) -> bytes:
    return subprocess.run(list(map(str, command)), cwd=bench.folder, capture_output=True, check=True).stdout


def _undecodable(bench: Bench, folder: Path) -> int:
    """One photo under two labels is a true fault of some datasets, and says nothing about decoding."""
    broken = json.loads(_output(bench, _verify(folder)))["broken"]
    return sum(finding["kind"] != "conflicting-labels" for finding in broken)


def _write_damaged(photos: Sequence[Path], folder: Path) -> int:
    """Zero a block at a random place in the last three quarters, clear of most photos' metadata."""
    rng = random.Random(0)
    large = [path for path in photos if path.stat().st_size > 2 * _ZEROED_BYTES]
    if not large:
        raise click.UsageError("These photos are too small to lose 4 KB. Give larger ones.")
    chosen = rng.sample(large, min(len(large), _DAMAGED_PHOTOS))
    (folder / "class").mkdir(parents=True)
    for path in chosen:
        data = bytearray(path.read_bytes())
        start = rng.randrange(len(data) // 4, len(data) - _ZEROED_BYTES - 2)
        data[start : start + _ZEROED_BYTES] = bytes(_ZEROED_BYTES)
        (folder / "class" / path.name).write_bytes(data)
    return len(chosen)
