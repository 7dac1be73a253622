"""A tool that binfeed has never heard of is read once its module has a line in the table."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from binfeed.runtime.vendors import table
from binfeed.runtime.vendors.formats import FileType, OutputFile, Timings, Values, VendorFormat
from binfeed.verdict.run_folder import read_run
from tests.support.runs import figure_of
from tests.support.sets import write_arrays

SCORES = np.random.default_rng(0).standard_normal((24, 3)).astype(np.float32)


def _find_files(folder, _names):
    """The toy tool writes call_N/OUTPUT.csv for the Nth batch."""
    for path in sorted(folder.glob("call_*/*.csv")):
        yield OutputFile(str(path.relative_to(folder)), int(path.parent.name[5:]), path.stem)


def _read_values(path, _output_name):
    return Values.shaped(np.loadtxt(path, np.float32, delimiter=",", ndmin=2))


def _read_timings(folder, samples_a_file, _remarks):
    return Timings(np.loadtxt(folder / "times.log"), samples_a_file, includes_copies=True)


TOY = SimpleNamespace(
    FORMATS=[
        VendorFormat(
            tool="toy",
            file_type=FileType(suffix=".csv", read=_read_values),
            find_files=_find_files,
            example="call_0/scores",
            read_timings=_read_timings,
            run_folder=re.compile("toy-[0-9]+"),
        )
    ]
)


@pytest.fixture
def score(run, monkeypatch):
    monkeypatch.setattr(table, "VENDORS", [*table.VENDORS, TOY])
    write_arrays(Path("set"), np.ones((24, 1), np.float32), SCORES.argmax(1), batch_size=2)
    for number, rows in enumerate(SCORES.reshape(12, 2, 3)):
        (folder := Path(f"result/toy-1/call_{number}")).mkdir(parents=True)
        np.savetxt(folder / "scores.csv", rows, delimiter=",")
        np.savetxt(folder / "features.csv", -rows, delimiter=",")
    np.savetxt("result/toy-1/times.log", [4.0] * 12)

    def call(*flags, ok=True):
        return run("score", "result", "--batches", "set", "-o", "run", *flags, ok=ok).stderr

    return call


def test_its_values_and_timings_become_a_run(score):
    score("--output-name", "scores")
    saved = read_run(Path("run"))
    (result,) = saved.run.results
    assert (saved.run.backend, figure_of(result), result.throughput) == ("toy", 1, 500)
    assert np.array_equal(saved.outputs[2], SCORES)


def test_it_gets_the_checks_that_every_tool_gets(score):
    assert "outputs features, scores" in score("--output-name", "logits", ok=False)
    Path("result/toy-1/call_3").rename("result/toy-1/call_12")
    Path("result/toy-1/call_5/scores.csv").write_text("1,nan,3\n1,2,3\n")
    said = " ".join(score("--output-name", "scores", ok=False).split())
    assert "test_3.bin missing" in said
    assert "call_12/scores.csv extra" in said
    assert "call_5/scores.csv NaN" in said
    Path("result/toy-2").mkdir()
    assert "the folders of 2 runs" in score(ok=False)


def test_without_its_line_its_files_are_no_outputs(score):
    table.VENDORS.remove(TOY)
    assert "no output for the set" in score(ok=False)
