"""Times whole processes in turn, round after round, so that all of them meet the same machine."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click
import xxhash

from binfeed.core.text import reason_table

_STOPWATCH = Path(__file__).with_name("stopwatch.py")
_POLL_S = 0.005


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
    """A command, and its times.

    `fresh_cache` gives each round an empty cache, so that its time includes compilation. One that `is_slow`
    runs only in every other round. `works_s` leave out start-up and exit: each runs from the moment that
    `Bench.out` appears to the last change of a file in it. `synced_s` include a `sync` after the exit.
    """

    name: str
    command: Sequence[object]
    fresh_cache: bool = False
    is_slow: bool = False
    exit_code: int = 0
    times_s: list[float] = field(default_factory=list)
    works_s: list[float] = field(default_factory=list)
    synced_s: list[float] = field(default_factory=list)
    cpus_s: list[float] = field(default_factory=list)
    peak_mb: float = 0.0

    @property
    def median_s(self) -> float:
        return statistics.median(self.times_s)

    @property
    def work_s(self) -> float:
        return statistics.median(self.works_s)


@dataclass(frozen=True)
class Timing:
    """Seconds from start to exit, of CPU, of the work itself and of a `sync` after, and the peak in MB."""

    seconds: float
    cpu_s: float
    work_s: float | None
    sync_s: float
    peak_mb: float


def binfeed(script: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", f"binfeed.scripts.{script}", *arguments]


def baseline(name: str, *arguments: object) -> list[object]:
    return [sys.executable, Path(__file__).parent / "baselines" / f"{name}.py", *arguments]


def race(
    bench: Bench,
    contenders: Sequence[Contender],
    inspect: Callable[[Contender], None] | None = None,
    warm_up: Sequence[Contender] | None = None,
    *,
    inspect_every_round: bool = False,
) -> None:
    """Warm the caches with an untimed run of each, or of `warm_up`, then time the rounds.

    `inspect` sees each one's output after its first timed run, or after each.
    """
    for contender in contenders if warm_up is None else warm_up:
        run_once(bench, contender)
        shutil.rmtree(bench.out, ignore_errors=True)
    for round_index in range(bench.rounds):
        for contender in contenders:
            if contender.is_slow and round_index % 2:
                continue
            timing = run_once(bench, contender, watch_out=True)
            contender.times_s.append(timing.seconds)
            contender.cpus_s.append(timing.cpu_s)
            contender.synced_s.append(timing.seconds + timing.sync_s)
            if timing.work_s is not None:
                contender.works_s.append(timing.work_s)
            contender.peak_mb = max(contender.peak_mb, timing.peak_mb)
            if inspect and (inspect_every_round or not round_index):
                inspect(contender)
            shutil.rmtree(bench.out, ignore_errors=True)


def run_once(bench: Bench, contender: Contender, *, watch_out: bool = False) -> Timing:
    """Run a contender. Its work is timed only with `watch_out`, which polls for `Bench.out`."""
    os.sync()  # The last contender's writes are not this one's cost.
    with tempfile.TemporaryDirectory(dir=bench.folder) as private, open(Path(private, "log"), "w+") as log:
        cache = private if contender.fresh_cache else str(bench.folder / "cache")
        figures = Path(private, "figures")
        process = subprocess.Popen(
            list(map(str, [sys.executable, "-S", _STOPWATCH, figures, *contender.command])),
            cwd=private,
            # An installed package has its bytecode, and a checkout gets it from the untimed run.
            env=os.environ | {"BINFEED_CACHE": cache, "PYTHONDONTWRITEBYTECODE": ""},
            stdout=log,
            stderr=log,
        )
        while watch_out and process.poll() is None and not bench.out.exists():
            time.sleep(_POLL_S)
        began = time.time()
        if process.wait() != contender.exit_code:
            log.seek(0)
            raise click.ClickException(f"{contender.name} ended with {process.returncode}:\n{log.read()}")
        seconds, cpu_s, peak_kb = map(float, figures.read_text().split())
    exited = time.perf_counter()
    os.sync()
    sync_s = time.perf_counter() - exited
    ended = max((path.stat().st_mtime for path in bench.out.glob("*.bin")), default=None)
    work_s = ended - began if watch_out and ended else None
    return Timing(seconds=seconds, cpu_s=cpu_s, work_s=work_s, sync_s=sync_s, peak_mb=peak_kb * 1024 / 1e6)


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


def print_ratios(ours: Contender, others: Sequence[Contender]) -> None:
    """Compare `ours` with each of `others`, by each way of timing them."""
    spans: dict[str, Callable[[Contender], float]] = {
        "whole processes": lambda each: each.median_s,
        "the work itself": lambda each: each.work_s,
        "until all is on the disk": lambda each: statistics.median(each.synced_s),
        "CPU time": lambda each: statistics.median(each.cpus_s),
    }
    for title, span in spans.items():
        rows = []
        for each in others:
            ratio = span(ours) / span(each)
            rows.append(
                (each.name, f"{span(each):6.2f} s{1 / ratio:7.2f} x its speed{ratio:6.2f} x its time")
            )
        click.echo(f"{ours.name}, {title} ({span(ours):.2f} s), against\n{reason_table(rows)}")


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
