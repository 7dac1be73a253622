"""Runs each test once for each release in data/. store.py says how to add one."""

import json
import os
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("data/*/record.json"))
assert RELEASES, "tests/release/data holds no release"


class Release:
    """A folder that store.py wrote: `files` as the release left them, and its `record`."""

    def __init__(self, folder):
        self.files = folder / "files"
        self.record = json.loads((folder / "record.json").read_text())
        self.runs = [thing for thing in self.record["commands"] if thing.endswith("-run")]

    def command(self, thing):
        """The words of the command that wrote `thing`."""
        if thing == "video-set" and not find_spec("mmaction"):
            pytest.skip("mmaction2 has no wheels for this machine")
        return shlex.split(self.record["commands"][thing])


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return Release(request.param)


@pytest.fixture
def stored(release, tmp_path):
    """The release, with a copy of its files in the working folder and their times put back."""
    shutil.copytree(release.files, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*"):
        os.utime(path, (release.record["source_time_s"],) * 2)
    return release
