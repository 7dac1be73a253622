"""Times whole processes in turn, round after round, so that all of them meet the same machine."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click
import xxhash

from binfeed.core.text import reason_table

_STOPWATCH = Path(__file__).with_name("stopwatch.py")


@dataclass(frozen=True)
class Bench:
    """What every benchmark is given. `folder` is scratch space, which is removed afterwards."""

    data: Path | None
    folder: Path
    rounds: int
    workers: int

    @property
    def out(self) -> Path:
        """Where contenders write. It is removed after each one."""
        return self.folder / "out"


@dataclass
class Contender:
    """`fresh_cache` gives each round an empty cache, so that its time includes compilation."""

    name: str
    command: Sequence[object]
    fresh_cache: bool = False
    exit_code: int = 0
    times_s: list[float] = field(default_factory=list)
    peak_mb: float = 0.0

    @property
    def median_s(self) -> float:
        return statistics.median(self.times_s)


def binfeed(script: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", f"binfeed.scripts.{script}", *arguments]


def baseline(name: str, *arguments: object) -> list[object]:
    return [sys.executable, Path(__file__).parent / "baselines" / f"{name}.py", *arguments]


def race(
    bench: Bench, contenders: Sequence[Contender], inspect: Callable[[Contender], None] | None = None
) -> None:
    """An untimed round warms the caches and lets `inspect` see each one's output. The timed rounds follow."""
    for round_index in range(bench.rounds + 1):
        for contender in contenders:
            seconds, peak_mb = run_once(bench, contender)
            if round_index:
                contender.times_s.append(seconds)
                contender.peak_mb = max(contender.peak_mb, peak_mb)
            elif inspect:
                inspect(contender)
            shutil.rmtree(bench.out, ignore_errors=True)


def run_once(bench: Bench, contender: Contender) -> tuple[float, float]:
    """Seconds from start to exit, and the largest resident size of any one of its processes in MB."""
    os.sync()  # The last contender's writes are not this one's cost.
    with tempfile.TemporaryDirectory(dir=bench.folder) as private, open(Path(private, "log"), "w+") as log:
        cache = private if contender.fresh_cache else str(bench.folder / "cache")
        figures = Path(private, "figures")
        process = subprocess.run(
            list(map(str, [sys.executable, "-S", _STOPWATCH, figures, *contender.command])),
            cwd=private,
            env=os.environ | {"BINFEED_CACHE": cache},
            stdout=log,
            stderr=log,
        )
        if process.returncode != contender.exit_code:
            log.seek(0)
            raise click.ClickException(f"{contender.name} ended with {process.returncode}:\n{log.read()}")
        seconds, peak_kb = map(float, figures.read_text().split())
    return seconds, peak_kb * 1024 / 1e6


def print_table(title: str, contenders: Sequence[Contender]) -> None:
    """Ratios are against the first contender."""
    rows = [
        (
            each.name,
            f"{each.median_s:7.2f} s ({min(each.times_s):.2f} to {max(each.times_s):.2f})"
            f"{contenders[0].median_s / each.median_s:7.2f} x{each.peak_mb:7,.0f} MB",
        )
        for each in contenders
    ]
    click.echo(f"\n{title}\n{reason_table(rows)}")


def checksums(folder: Path) -> Mapping[str, str]:
    """Each batch file's checksum, by its name."""
    found = {}
    for path in folder.glob("*.bin"):
        checksum = xxhash.xxh3_128()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum.update(block)
        found[path.name] = checksum.hexdigest()
    return found


def require_same_bytes(outputs: Mapping[str, Mapping[str, str]]) -> None:
    """A speed means nothing unless the bytes are the first contender's."""
    (reference, expected), *others = outputs.items()
    for name, actual in others:
        if not expected or actual != expected:
            raise click.ClickException(f"{name} did not write the bytes of {reference}.")
    click.echo(f"  The same bytes as {reference}: {', '.join(name for name, _ in others)}.")
