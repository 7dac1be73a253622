"""A user's command that runs batch files on a device."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from binfeed.core.errors import BinfeedError, UsageError, describe_os_error
from binfeed.core.files import files_sha256
from binfeed.core.flags import flag_words, option
from binfeed.core.names import decode_text
from binfeed.core.text import printable, shell_word
from binfeed.recipes.recipe import Layout

_PLACE = re.compile(r"\{(model|inputs|outputs)\}")
_EXAMPLE = "--run './board.sh {model} {inputs} {outputs}'"
_SHELL_WORDS = ("|", "||", "&&", ";", ">", ">>", "<", "2>&1")
_GRACE_S = 3
_SHOWN_BYTES, _SHOWN_LINES = 4000, 20


@dataclass(frozen=True, kw_only=True)
class Command:
    """--run, and what goes with it.

    `layout`, `input_dtype` and `quantize` are the form of the device's input. `device` and `precision` are
    only for the report.
    """

    line: str = option("--run", "")
    portion_mb: int = option("--run-portion", 128)
    time_limit_s: float = option("--run-time-limit", 600.0)
    layout: Layout | None = option("--layout", None)
    input_dtype: str | None = option("--dtype", None)
    quantize: str | None = option("--quantize", None)
    dtype: tuple[str, ...] = option("--output-dtype", ())
    shape: tuple[str, ...] = option("--output-shape", ())
    dequantize: tuple[str, ...] = option("--dequantize", ())
    classes: int | None = option("--classes", None)
    device: str | None = option("--device", None)
    precision: str | None = option("--precision", None)

    @property
    def words(self) -> list[str]:
        try:
            return shlex.split(self.line)
        except ValueError as error:
            raise UsageError(f"--run cannot be split into words: {error}. Mend its quotes.") from None

    def check(self) -> None:
        if not {"inputs", "outputs"} <= set(_PLACE.findall(self.line)):
            raise UsageError(f"--run needs {{inputs}} and {{outputs}}, as in {_EXAMPLE}.")
        if found := [word for word in self.words if word in _SHELL_WORDS]:
            raise UsageError(
                f"--run has no shell, so {found[0]} would be an argument. Write a script: {_EXAMPLE}."
            )
        if not _PLACE.search(program := self.words[0]) and not shutil.which(program):
            is_here = os.path.isfile(program)
            way_out = "Make it executable, and begin its path with ./" if is_here else "Give its path"
            raise UsageError(f"--run cannot start {shell_word(program)}. {way_out}.")

    @property
    def identity(self) -> object:
        """The options but the time limit, and the contents of the program and of words that are files."""
        paths = shutil.which(self.words[0]) or "", *self.words[1:]
        files = [Path(path) for path in paths if os.path.isfile(path)]
        return flag_words(replace(self, time_limit_s=0)), files_sha256(files)

    def flags(self) -> list[str]:
        """Give the words for a report, without those of the line that may be hosts or passwords."""
        program, *others = self.words
        shown = (word if _PLACE.fullmatch(word) or os.path.isfile(word) else "..." for word in others)
        line = " ".join(word if _PLACE.fullmatch(word) else shlex.quote(word) for word in (program, *shown))
        return flag_words(replace(self, line=line))

    def call(self, places: Mapping[str, Path], log: Path) -> None:
        """Run it to its end, or raise BinfeedError. After a fault, its children are stopped too."""
        words = [_PLACE.sub(lambda place: os.path.abspath(places[place[1]]), word) for word in self.words]
        try:
            with log.open("wb") as output:
                process = subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
                )
        except OSError as error:
            raise BinfeedError(
                f"--run cannot start {shell_word(words[0])}: {describe_os_error(error)}"
            ) from error
        try:
            if code := process.wait(self.time_limit_s):
                ending = f"exit code {code}" if code > 0 else signal.strsignal(-code)
                raise BinfeedError(f"The command of --run failed ({ending}).")
        except subprocess.TimeoutExpired:
            raise BinfeedError(
                f"The command of --run was stopped after {self.time_limit_s:g} s. If it is only slow, raise "
                "--run-time-limit, or lower --run-portion."
            ) from None
        finally:
            if process.returncode != 0:
                _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End a command and its children, with time for it to clean the device."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        os.killpg(process.pid, signal.SIGKILL)
    process.poll()


def end_of_output(log: Path) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _SHOWN_BYTES))
        if lines := [line for line in decode_text(file.read()).splitlines() if line.strip()]:
            return "\n  ".join(["The end of its output:", *map(printable, lines[-_SHOWN_LINES:])])
    return ""
