"""What happens around a command changes neither its exit code nor what it leaves behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from binfeed.core.text import shell_command
from tests.support.models import write_classifier
from tests.support.runs import scores_for, write_run
from tests.support.sets import write_arrays

BINFEED = [sys.executable, "-m", "binfeed"]


@pytest.mark.parametrize(("flags", "code"), [([], 3), (["--max-error", "1"], 0), (["--max-drop", "x"], 2)])
def test_a_closed_pipe_keeps_the_exit_code(flags, code):
    for name in "ab":
        write_run(name, {8: scores_for([1, 2])}, [1, 2])
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*BINFEED, "compare", "a", "b", *flags], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == code


def test_text_that_the_terminal_cannot_show_is_escaped():
    write_run("猫", {8: scores_for([1, 2])}, [1, 2])
    done = subprocess.run(
        [*BINFEED, "compare", "猫", "猫"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert (done.returncode, done.stderr, b"\\u732b" in done.stdout) == (3, b"", True)


def test_sigterm_leaves_no_draft():
    write_arrays(Path("set"), np.ones((2, 3, 8, 8), np.float32), batch_size=2)
    command = [
        *BINFEED,
        "bench",
        "set",
        "--model",
        write_classifier("m.onnx"),
        "--time-budget",
        "600",
        "-o",
        "run",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert b"Chose" in process.stderr.readline()  # by then there is a draft
        process.send_signal(signal.SIGTERM)
        assert (process.wait(), b"Traceback" in process.stderr.read()) == (143, False)
    assert sorted(os.listdir()) == ["m.onnx", "set"]


def test_a_printed_command_gives_the_shell_the_same_words():
    words = ["a b", "it's", "$HOME`x`", "line\nbreak", "caf\udce9'\\\x1bf", "猫\u200b"]
    line = shell_command(["printf", "%s\\0", *words, Path("-x")])
    assert line.isprintable()
    given = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout.split(b"\0")
    assert given[:-1] == [*map(os.fsencode, words), b"./-x"]
