"""The commands of docs/port-a-model.md, as they stand there, on the real photos."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from binfeed import open_batches
from binfeed.verdict.run_folder import read_run
from tests.support.manual import CHECKOUT, shell_lines
from tests.support.runs import figure_of

PAGE = (CHECKOUT / "docs/port-a-model.md").read_text()


def write_as_msame_would():
    """There is no Ascend device here, so the deployed run's scores stand in for its answers."""
    batches = open_batches("out/validate/batches")
    scores = read_run(Path("out/validate/deployed")).outputs[batches.batch_size]
    padded = np.pad(scores, ((0, -len(scores) % batches.batch_size), (0, 0)))
    folder = Path("result/20240101_120000")
    folder.mkdir(parents=True)
    for index, rows in enumerate(np.split(padded, len(batches))):
        np.savetxt(folder / f"test_{index}_output_0.txt", rows, "%g", newline=" \n")


def comparison(folder):
    return json.loads(Path(folder, "comparison.json").read_text())


def follow_the_page(run, photos):
    """Each verdict, with the output of the command that gave it."""
    Path("data/imagenet").mkdir(parents=True)
    Path("data/imagenet/val").symlink_to(photos)
    verdicts = []
    for line in shell_lines(PAGE):
        program, *words = shlex.split(line, comments=True)
        assert program == "binfeed"
        if words[0] == "score":
            write_as_msame_would()
        elif words[0] in ("bench", "validate"):
            words += ["--time-budget", "0"]  # no verdict here is on speed
        code = int(match[1]) if (match := re.search(r"# exits with (\d)", line)) else 0
        result = run(*words, ok=code == 0)
        assert result.exit_code == code, result.output
        found = re.findall(r"^(?:PASS|FAIL|INCONCLUSIVE)\b", result.stdout, re.MULTILINE)
        verdicts += [(word, result.stdout) for word in found]
    return verdicts


@pytest.mark.integration
def test_the_page_does_what_it_says(run, photos):
    words, (passed, unsettled, _, failed) = zip(*follow_the_page(run, photos), strict=True)
    assert words == ("PASS", "INCONCLUSIVE", "PASS", "FAIL")
    assert all(text in passed for text in ("PASS: ", "-1.88 to +1.88", "81.00%"))
    assert "About 381 samples" in unsettled
    for folder in ("out/validate/comparison", "out/verdict"):
        (row,) = comparison(folder)["rows"]
        assert row["changed"] == 0
        assert row["outputs"]["largest"] < 1e-3

    assert all(text in failed for text in ("FAIL (a mismatch allowed): ", "69.50%"))
    assert re.search("recipe channel order +rgb +bgr", failed)
    swapped = comparison("out/bgr-verdict")
    assert "bgr" in json.dumps(swapped["differences"]).lower()
    (row,) = swapped["rows"]
    benched = [
        figure_of(read_run(Path(each)).run.results[0]) for each in ("out/validate/reference", "out/bgr-run")
    ]
    assert [row["top1"]["reference"], row["top1"]["run"]] == benched
    changes = list(csv.DictReader(Path("out/bgr-verdict/changed.csv").read_text("utf-8-sig").splitlines()))
    assert len(changes) == row["changed"]
    assert sum(change["outcome"] == "lost" for change in changes) == row["top1"]["lost"]
    assert Path("out/bgr-verdict/changed.png").is_file()
    assert "\nFAIL" in run("compare", "out/validate/deployed", "out/bgr-run", ok=False).stdout
