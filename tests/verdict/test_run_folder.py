import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from binfeed.core.errors import BinfeedError
from binfeed.core.publishing import drafting
from binfeed.core.sample import Sample
from binfeed.core.speed import Latency
from binfeed.reports.markdown import markdown
from binfeed.reports.publish import publish_run
from binfeed.reports.run import run_sections
from binfeed.verdict.run import ModelInfo, OutputInfo, Result, Run, SetInfo
from binfeed.verdict.run_folder import RUN_FOLDER, outputs_name, read_run
from binfeed.verdict.tasks.figures import Figure
from tests.support.sets import snapshot

SOURCES = ("a/1.jpg", "b/caf\udce9\n.jpg")
LATENCY = Latency(p50=2.0, p90=None, p99=None, mean=2.0, min=1.0, max=3.0, calls=5, unstable=True)
RUN = Run(
    model=ModelInfo(name="net.onnx", sha256="ab", untrained=False),
    backend="onnxruntime",
    device="cpu",
    device_name="Some CPU",
    precision="float32",
    versions={"binfeed": "1"},
    batch_set=SetInfo(path="set", identity="cd", samples=2, skipped=0, demo=False, recipe={"size": [1, 2]}),
    command="binfeed bench set",
    outputs=[OutputInfo(name="y", shape=[3], dtype="float64", metric="classification")],
    created="2026-01-01T00:00:00+00:00",
    task="classification",
    results=[
        Result(
            batch_size=4,
            samples=2,
            figures={"top1": Figure(0.5), "top5": Figure(1.0)},
            throughput=2000.0,
            latency_ms=LATENCY,
        )
    ],
)


def publish(folder, run=RUN):
    with drafting(RUN_FOLDER, folder) as draft:
        for result in run.results:
            np.save(draft.file(outputs_name(result.batch_size)), np.eye(2, 3))
        publish_run(draft, run, list(map(Sample, SOURCES, [0, 2])), np.arange(2))
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return snapshot(publish(tmp_path_factory.mktemp("runs") / "run"))


@pytest.fixture
def folder(tmp_path, published):
    (tmp_path / "run/outputs").mkdir(parents=True)
    for name, content in published.items():
        (tmp_path / "run" / name).write_bytes(content)
    return tmp_path / "run"


def test_a_run_reads_back_as_written(folder, published):
    assert set(published) == {"report.json", "report.md", "report.png", "samples.jsonl", "outputs/bs4.npy"}
    stored = read_run(folder)
    assert (stored.run, stored.sources, stored.labels.tolist()) == (RUN, SOURCES, [0, 2])
    assert np.array_equal(stored.outputs[4], np.eye(2, 3))


def test_a_run_needs_no_timings(tmp_path):
    untimed = replace(RUN, results=[replace(RUN.results[0], throughput=None, latency_ms=None)])
    assert read_run(publish(tmp_path / "run", untimed)).run == untimed


def test_only_the_earlier_runs_own_files_are_replaced(folder, published):
    for name in ("notes.txt", "outputs/mine.npy"):
        (folder / name).write_text("mine")
    publish(folder, replace(RUN, results=[replace(RUN.results[0], batch_size=8)]))
    expected = set(published) - {"outputs/bs4.npy"} | {"outputs/bs8.npy", "notes.txt", "outputs/mine.npy"}
    assert set(snapshot(folder)) == expected
    assert list(read_run(folder).outputs) == [8]


@pytest.mark.parametrize("name", ["notes.txt", "report.md", "report.json"])
def test_a_folder_of_other_files_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"format": 1, "results": []}')
    with pytest.raises(BinfeedError, match=f"holds {name}, and is not a run"):
        publish(tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_the_current_folder_can_be_the_run():
    assert read_run(publish(Path())).run == RUN


@pytest.mark.parametrize("name", ["run", "new"])
def test_an_interrupted_run_changes_nothing(folder, published, name):
    with pytest.raises(KeyboardInterrupt), drafting(RUN_FOLDER, folder.with_name(name)):
        raise KeyboardInterrupt
    assert os.listdir(folder.parent) == ["run"]
    assert snapshot(folder) == published


def test_what_a_killed_run_left_is_cleared(folder, published):
    (folder / ".binfeed-draft/outputs").mkdir(parents=True)
    (folder / ".binfeed-draft/outputs/bs9.npy").touch()
    (folder / "report.json").unlink()
    (folder / ".binfeed-swapping").touch()
    with pytest.raises(BinfeedError, match="not a run that this binfeed can replace"):
        publish(folder)
    (folder / ".binfeed-swapping").write_text(json.dumps(list(published)))
    with pytest.raises(BinfeedError, match="is not a run"):
        read_run(folder)
    assert snapshot(publish(folder)) == published


def test_two_commands_cannot_write_one_run(tmp_path):
    with drafting(RUN_FOLDER, tmp_path / "run") as first:
        with pytest.raises(BinfeedError, match="Another run is writing"):
            publish(tmp_path / "run")
        assert first.path.is_dir()


@pytest.mark.parametrize("name", ["report.json", "samples.jsonl", "outputs/bs4.npy"])
def test_a_cut_or_missing_file_is_named(folder, published, name):
    (folder / name).write_bytes(published[name][:-9])
    with pytest.raises(BinfeedError, match=f"{name} is damaged"):
        read_run(folder)
    (folder / name).unlink()
    with pytest.raises(BinfeedError, match=name):
        read_run(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2.*Upgrade binfeed"),
        ({"format": "1"}, "damaged"),
        ({"results": []}, "damaged: it has no results"),
        ({"results": [{"batch_size": 4}]}, "damaged"),
        ({"model": "net"}, "damaged: Expected object, got str at model"),
        ({"label_offset": True}, "damaged: Expected int, got .* at label_offset"),
    ],
)
def test_a_newer_or_wrong_report_is_refused(folder, published, change, message):
    (folder / "report.json").write_text(json.dumps(json.loads(published["report.json"]) | change))
    with pytest.raises(BinfeedError, match=message):
        read_run(folder)


def test_unknown_keys_are_ignored(folder, published):
    (folder / "report.json").write_text(json.dumps(json.loads(published["report.json"]) | {"later": 1}))
    assert read_run(folder).run == RUN


def test_names_stay_text(tmp_path):
    name = "<b>$\\frac{$|[x](y)```\x1b\udce9\n# 模型.onnx"
    run = replace(RUN, model=replace(RUN.model, name=name), command=f"binfeed bench {name}", notes=[name])
    prose, command = markdown(run_sections(run)).split("To repeat it\n\n")
    assert (
        prose.count(r"\<b\>\$\\frac{\$\|\[x\](y)\`\`\`\\x1b\\udce9\\n\# 模型.onnx")
        == prose.count("模型")
        == 3
    )
    assert command.split("\n")[::2] == ["````sh", "````"]
    with Image.open(publish(tmp_path / "run", run) / "report.png") as figure:
        assert figure.width > 1000


def test_a_file_named_like_an_output_stays_unless_the_run_lists_it(folder):
    (folder / "outputs/bs8.npy").write_text("mine")
    publish(folder)
    with pytest.raises(BinfeedError, match=r"bs8\.npy exists, and is not a file of an earlier run"):
        publish(folder, replace(RUN, results=[replace(RUN.results[0], batch_size=8)]))
    assert (folder / "outputs/bs8.npy").read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "backend", "timed_by"),
    [("bench", "torch", "binfeed"), ("score", "msame", "tool"), ("score", "ais_bench", "tool, compute only")],
)
def test_who_timed_a_run_is_inferred_where_it_is_not_recorded(folder, published, command, backend, timed_by):
    report = json.loads(published["report.json"]) | {"command": f"binfeed {command} x", "backend": backend}
    del report["timed_by"]
    (folder / "report.json").write_text(json.dumps(report))
    assert read_run(folder).run.timed_by == timed_by
