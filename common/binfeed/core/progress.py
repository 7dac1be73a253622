"""Progress, notes and warnings, all on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from binfeed.core.text import printable_lines

Advance = Callable[[int], None]

_FIRST_LOG_LINE_S = 5.0
_LONGEST_LOG_GAP_S = 300.0

# Shared by all threads. A lock could be held at a fork, so each change is one atomic call.
_said: dict[str, object] = {}
_blocks_without_repeats: list[None] = []
_captures: list[list[str]] = []
_counts: list[None] = []
_silences: list[None] = []


def note(message: str) -> None:
    """Tell the user of a choice that was made for them."""
    _say(f"Note: {message}")


def warn(message: str) -> None:
    """Tell the user of something that makes a timing less sure, or costs time. All else is a doubt."""
    if _captures:
        _captures[-1].append(message)
    else:
        _say(f"Warning: {message}")


@dataclass
class Remarks:
    """Notes and warnings: shown as they arise, and kept for the report."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def note(self, message: str) -> None:
        self.notes.append(message)
        note(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        warn(message)


@contextmanager
def without_repeats() -> Iterator[None]:
    """Show each note and warning once, whichever thread says it, until the outermost such block ends."""
    _blocks_without_repeats.append(None)
    try:
        yield
    finally:
        _blocks_without_repeats.pop()
        if not _blocks_without_repeats:
            _said.clear()


@contextmanager
def silence() -> Iterator[None]:
    """Show no progress, note or warning. Remarks are still kept."""
    _silences.append(None)
    try:
        yield
    finally:
        _silences.pop()


@contextmanager
def captured_warnings() -> Iterator[list[str]]:
    """Yield a list that takes this process's warnings in place of standard error."""
    _captures.append([])
    try:
        yield _captures[-1]
    finally:
        _captures.pop()


def _say(remark: str) -> None:
    claim = object()
    if _silences or (_blocks_without_repeats and _said.setdefault(remark, claim) is not claim):
        return
    print(printable_lines(remark), file=sys.stderr, flush=True)


@contextmanager
def progress(action: str, total: int, unit: str) -> Iterator[Advance]:
    """Yield a function that counts finished items: a bar on a terminal, a few plain lines in a log.

    Work that begins while other work is being counted shows nothing.
    """
    if _counts or _silences:
        yield lambda _count: None
        return
    with ExitStack() as stack:
        _counts.append(None)
        stack.callback(_counts.pop)
        is_terminal = sys.stderr.isatty()
        yield (
            stack.enter_context(_bar(action, total, unit)) if is_terminal else _log_lines(action, total, unit)
        )


@contextmanager
def _bar(action: str, total: int, unit: str) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.completed:,}/{task.total:,}  {task.fields[rate]:,.0f} " + unit + "/s"),
        TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(action, total=total, rate=0)
        yield lambda count: bar.update(task, advance=count, rate=bar.tasks[0].speed or 0)


def _log_lines(action: str, total: int, unit: str) -> Advance:
    start = time.monotonic()
    done = 0
    next_line_s = _FIRST_LOG_LINE_S

    def advance(count: int) -> None:
        nonlocal done, next_line_s
        done += count
        elapsed_s = time.monotonic() - start
        if elapsed_s >= next_line_s and 0 < done < total:
            next_line_s = elapsed_s + min(elapsed_s, _LONGEST_LOG_GAP_S)
            rate = done / elapsed_s
            line = f"{action}: {done:,}/{total:,} {unit}, {rate:,.0f}/s, {(total - done) / rate:,.0f} s left"
            print(line, file=sys.stderr, flush=True)

    return advance
