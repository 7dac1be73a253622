"""The commands of docs/port-a-model.md, as they stand there, on the real photos."""

import json
import re
import shlex
from pathlib import Path

import numpy as np

from binfeed import open_batches
from binfeed.evaluate.run_reader import read_run
from tests.support.manual import CHECKOUT, shell_lines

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


def test_the_page_does_what_it_says(run, photos):
    Path("data/imagenet").mkdir(parents=True)
    Path("data/imagenet/val").symlink_to(photos)
    verdicts, shown = [], ""
    for line in shell_lines(PAGE):
        program, *words = shlex.split(line, comments=True)
        assert program == "binfeed"
        if words[0] == "score":
            write_as_msame_would()
        code = int(match[1]) if (match := re.search(r"# exits with (\d)", line)) else 0
        result = run(*words, ok=code == 0)
        assert result.exit_code == code, result.output
        verdicts += re.findall(r"^(?:PASS|FAIL|INCONCLUSIVE)\b", result.stdout, re.MULTILINE)
        shown += result.stdout
    assert verdicts == ["PASS", "INCONCLUSIVE", "PASS", "FAIL"]
    assert all(figure in shown for figure in ("1.88", "81.00%", "69.50%"))
    for folder in ("out/validate/comparison", "out/verdict"):
        assert [row["changed"] for row in comparison(folder)["rows"]] == [0]
    assert "bgr" in json.dumps(comparison("out/bgr-verdict")["differences"]).lower()
    assert {"changed.csv", "changed.png"} < {path.name for path in Path("out/bgr-verdict").iterdir()}
