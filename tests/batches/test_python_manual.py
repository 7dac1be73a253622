"""The code in docs/formats.md, run as it stands, and what the page promises."""

import os
import pickle
import re
import resource
from pathlib import Path

import pytest

from binfeed import BinfeedError, open_batches
from tests.support.sets import write

PAGE = Path(__file__).parents[2] / "docs/formats.md"
[READING] = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def test_the_reading_example(capsys):
    write(Path("out/volo-bs16"), 20, batch_size=16)
    exec(READING, {})
    shapes = re.findall(r"^\((\d+), 3, 4, 5\)", capsys.readouterr().out, re.MULTILINE)
    assert shapes == ["16", "4", "20"]


def test_a_set_outlives_a_change_of_folder_and_a_pickle(monkeypatch):
    write(Path("set"))
    batches = open_batches("set")
    monkeypatch.chdir("set")
    assert pickle.loads(pickle.dumps(batches))[-1].labels.tolist() == [2, 0]
    assert repr(batches) == "<BatchSet set: 10 samples, 3 x float32[4,3,4,5]>"


def test_misuse_fails_where_it_happens():
    batches = write(Path("set")).batch_set
    with pytest.raises(ValueError, match="at least 1"):
        batches.read(0)
    with pytest.raises(IndexError, match="no batch 3 in a set of 3 files"):
        batches[3]
    with pytest.raises(TypeError, match="slice"):
        batches[:2]
    with pytest.raises(ValueError, match="read-only"):
        batches.labels[0] = 1


def test_holding_too_many_batches_is_explained():
    batches = write(Path("set")).batch_set
    assert batches.labels is not None
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = len(os.listdir("/dev/fd")) + 20
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, limits[1]))
    try:
        assert len(list(batches.read(1))) == 10
        with pytest.raises(BinfeedError, match="each memory-mapped batch holds one"):
            [batches[0] for _ in range(allowed)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
