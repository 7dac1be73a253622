"""The seam itself: a source is one class and one line of the table."""

import json
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

from binfeed import open_batches
from binfeed.batches.format import Record
from binfeed.commands.preprocess import plan_set, preprocess
from binfeed.commands.sources import SOURCES, open_source
from binfeed.commands.verify_dataset import verify
from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.data.images import source as image_source
from binfeed.data.labels.dataset import Dataset
from binfeed.data.labels.listing import Labelling
from binfeed.data.sources.options import SourceOptions
from binfeed.data.sources.source import CheckResult, Checks, Production, Source
from tests.support import cifar
from tests.support.images import class_folders


@dataclass
class Rows:
    """Both the producer and the checker."""

    rows: np.ndarray

    def prepare(self, sample_count):
        pass

    def check(self, record):
        if np.isnan(self.rows[int(record.source)]).any():
            raise BrokenSampleError("damaged", "holds NaN")
        return CheckResult()

    def fill(self, record, row):
        self.check(record)
        row[...] = self.rows[int(record.source)]


class NpzSource(Source):
    kind = "an .npz file"
    unit = "row"

    def claims(self):
        return self.path.suffix == ".npz"

    @cached_property
    def arrays(self):
        with np.load(self.path) as file:
            return dict(file)

    def list_samples(self):
        records = [Record(str(index), int(label), 0, 0) for index, label in enumerate(self.arrays["labels"])]
        return Dataset(self.path, records, ("even", "odd"), {}, demo=False)

    def production(self, wanted):
        rows = self.arrays["rows"]
        return Production(
            producer=Rows(rows),
            sample_shape=rows.shape[1:],
            dtype="float32",
            layout="nc",
            recipe={},
            versions={},
        )

    def checks(self):
        return Checks(dataset=self.dataset, checker=Rows(self.arrays["rows"]))


def test_one_line_of_the_table_gives_a_source_to_every_command(run, monkeypatch):
    rows = np.arange(15, dtype=np.float32).reshape(5, 3)
    rows[1, 2] = np.nan
    np.savez("toy.npz", rows=rows, labels=np.arange(5) % 2)
    writing = ["preprocess-images", "toy.npz", "-o", "set", "--batch-size", 4]
    assert "toy.npz is not a folder" in run(*writing, ok=False).stderr

    monkeypatch.setitem(SOURCES, f"{__name__}:NpzSource", "path")

    report = json.loads(run("verify-dataset", "toy.npz", "--json", ok=False).stdout)
    assert (report["checked"], [each["source"] for each in report["broken"]]) == ({"row": 5}, ["1"])
    assert "1 of 5 rows cannot be read" in run(*writing, ok=False).stderr
    assert "4 rows -> 1 x float32[4,3]" in run(*writing, "--exclude", "brokenfiles.log").stdout
    assert Path("set/test_0.bin").read_bytes() == rows[[0, 2, 3, 4]].tobytes()
    assert list(open_batches("set").labels) == [0, 0, 1, 0]
    refusal = run(*writing, "--split", "test", "--label-offset", 1, ok=False).stderr
    assert "toy.npz is an .npz file, so --label-offset and --split would have no effect" in refusal
    assert "an .npz file" in run("verify-dataset", "nowhere", ok=False).stderr


def test_a_source_is_listed_once_and_planning_writes_nothing(tmp_path, monkeypatch):
    folder = class_folders(tmp_path / "pets", {"cat": 2, "dog": 1})
    listed, walk = [], image_source.walk_images
    monkeypatch.setattr(image_source, "walk_images", lambda root: listed.append(root) or walk(root))
    source = open_source(folder)
    assert not listed
    assert verify(source, out_path=tmp_path / "broken.log").ok
    plan = plan_set(source)
    assert list(tmp_path.iterdir()) == [folder]
    written = preprocess(source, tmp_path / "set").written
    assert (written.contents.settings, plan.settings.batch_size, len(listed)) == (plan.settings, 16, 1)
    assert list(written.batch_set.sources) == [record.source for record in plan.records]


def test_checking_covers_both_of_cifars_splits_and_evaluating_one(tmp_path):
    folder = cifar.write_pickles(tmp_path / "ten", cifar.cifar10_files())
    evaluated, checked = open_source(folder), open_source(folder, only_checking=True)
    assert (len(evaluated.dataset.records), len(checked.dataset.records)) == (30, 180)
    assert (evaluated.noun, evaluated.default_recipe()) == ("CIFAR-10 test image", "cifar10")


def test_a_batch_set_can_only_be_checked(tmp_path):
    preprocess(open_source(class_folders(tmp_path / "pets", {"cat": 1})), tmp_path / "set")
    source = open_source(tmp_path / "set", only_checking=True)
    assert verify(source, out_path=tmp_path / "broken.log").checked == {"batch file": 1}
    with pytest.raises(BinfeedError, match="is a batch set, which can only be checked"):
        preprocess(source, tmp_path / "again")


def test_every_option_gives_its_flag():
    given = {
        "labelling": Labelling(labels=Path("a.txt"), class_map="folders", label_offset=-1),
        "split": "train",
        "cifar_labels": "coarse",
        "config": "c.py",
        "cfg_options": ("a=1", "b=2"),
        "phase": "val",
        "ann_file": Path("v.txt"),
        "data_root": Path("v"),
        "time_limit_s": 1.5,
    }
    assert given.keys() == {field.name for field in fields(SourceOptions)}
    assert " ".join(SourceOptions(**given).flags()) == (
        "--labels a.txt --class-map folders --label-offset -1 --split train --cifar-labels coarse "
        "--config c.py --cfg-options a=1 --cfg-options b=2 --phase val --ann-file v.txt --data-root v "
        "--time-limit 1.5"
    )
    assert SourceOptions().flags() == []
