"""What the installers share: one lock, and commands that write to a log and show a few lines of progress.

This runs before anything is installed, so it uses the standard library alone.
"""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent

# A terminal's one line of progress is redrawn at every poll. Elsewhere lines come at growing gaps.
POLL_S, FIRST_LINE_S, LONGEST_GAP_S = 1.0, 15.0, 120.0
_LINES_SHOWN_ON_FAILURE = 12
_CLEAR_LINE = "\r\x1b[K"


class SetupError(Exception):
    """A step failed. Its `cause` may name the way out itself."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(f"{cause}\n{way_out}".rstrip())
        self.cause = cause


def run_tool(work: Callable[[], None], folder: Path) -> None:
    """Do an installer's work on `folder`, and turn a failure into a message and an exit code."""
    try:
        work()
    except SetupError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: cannot set up {folder}: {error}. Choose another environment with VENV=PATH.")
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other installers out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".binfeed.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another set-up of {folder}.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class SetupLog:
    """Runs commands with their output in the file at `path`. Its pip is that of `python`."""

    def __init__(self, path: Path, python: str | Path = sys.executable) -> None:
        self._path, self._python = path, python
        self._start = time.monotonic()
        self._next_line_s = FIRST_LINE_S
        path.unlink(missing_ok=True)

    def pip(self, *words: str | Path) -> None:
        way_out = "Check the network and the free space, then run make again: it carries on from here."
        self.run(
            self._python, "-m", "pip", "--disable-pip-version-check", "--no-input", *words, way_out=way_out
        )

    def run(self, *command: str | Path, way_out: str) -> None:
        """Run a command to its end. A failure shows the log's last lines, its path and `way_out`."""
        # pip downloads into the temporary folder, so that folder's size shows how far it has come.
        with self._path.open("ab") as log, tempfile.TemporaryDirectory(prefix="binfeed-setup-") as scratch:
            log.write(os.fsencode(f"$ {shlex.join(map(str, command))}\n"))
            log.flush()
            environment = os.environ | {"TMPDIR": scratch, "PIP_PROGRESS_BAR": "off"}
            with subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
                self._wait(process, scratch)
        if process.returncode:
            ending = "".join(f"\n  {line[:300]}" for line in self._lines()[-_LINES_SHOWN_ON_FAILURE:])
            raise SetupError(f"the set-up failed. Its log, {self._path}, ends:{ending}", way_out)

    def _wait(self, process: "subprocess.Popen[bytes]", scratch: str) -> None:
        on_terminal = sys.stderr.isatty()
        try:
            while process.poll() is None:
                try:
                    process.wait(POLL_S)
                except subprocess.TimeoutExpired:
                    self._show_progress(scratch, on_terminal)
        finally:
            if on_terminal:
                print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def _show_progress(self, scratch: str, on_terminal: bool) -> None:
        elapsed_s = time.monotonic() - self._start
        if not on_terminal and elapsed_s < self._next_line_s:
            return
        self._next_line_s = elapsed_s + min(elapsed_s, LONGEST_GAP_S)
        fetched = f", {megabytes:,} MB fetched" if (megabytes := _folder_bytes(scratch) // 10**6) else ""
        line = f"  {elapsed_s:.0f} s{fetched}: {_without_addresses(self._lines()[-1])}"
        line = line[: shutil.get_terminal_size((110, 0)).columns - 1]
        print(_CLEAR_LINE + line if on_terminal else line + "\n", end="", file=sys.stderr, flush=True)

    def _lines(self) -> list[str]:
        """The log's lines that say something."""
        lines = self._path.read_text("utf-8", "replace").splitlines()
        return [
            line for line in lines if line.strip() and not line.startswith("Requirement already satisfied")
        ]


def _without_addresses(line: str) -> str:
    """A line of pip's with each URL cut down to its file name."""
    return " ".join(word.rpartition("/")[2] if "://" in word else word for word in line.split())


def _folder_bytes(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # pip is at work in it
                total += os.path.getsize(os.path.join(parent, name))
    return total


def fill_once(folder: Path, fill: Callable[[Path, SetupLog], None], purpose: str) -> None:
    """Have `fill` write `folder`, unless it exists. The folder appears whole or not at all."""
    if folder.is_dir():
        return
    with locked(folder.parent):
        if folder.is_dir():
            return
        print(f"Fetching {folder.name} for {purpose}.", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, folder.name)
            fill(draft, SetupLog(folder.with_name(f"{folder.name}.log")))
            draft.rename(folder)
