"""What a reader of the terminal, report.md and report.png is told."""

from dataclasses import replace
from html import unescape
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL.ImageDraw import ImageDraw

from binfeed.core.sections import Bar, Heading, Plot, Table, Text
from binfeed.core.speed import GpuTimes, Spread
from binfeed.reports import run_differences
from binfeed.reports.markdown import markdown as as_markdown
from binfeed.reports.page import html
from binfeed.reports.plots import plot_image, report_image
from binfeed.reports.run import run_sections, run_summary
from binfeed.reports.terminal import terminal_text
from binfeed.verdict.comparison.result import Side
from binfeed.verdict.tasks.figures import Figure
from tests.verdict.test_run_folder import RUN as OF_THREE_CLASSES

RUN = replace(OF_THREE_CLASSES, outputs=[replace(OF_THREE_CLASSES.outputs[0], shape=[10])])
SCORED = replace(
    RUN.results[0],
    figures={
        "top1": Figure(0.5, (0.0945, 0.9055)),
        "top5": Figure(1.0, (0.3424, 1.0)),
        "mean_class_accuracy": Figure(0.25),
    },
)


def markdown(run):
    return as_markdown(run_sections(run))


def figure_words(run):
    with patch.object(ImageDraw, "text") as write:
        report_image(run_sections(run))
    return " ".join(call.args[1] for call in write.call_args_list)


def everywhere(run):
    return [
        run_summary(run, folder=Path("run")),
        markdown(run),
        figure_words(run),
        unescape(html(run_sections(run), "report")),
    ]


def test_the_tables_have_intervals_and_the_record_has_the_machine():
    run = replace(RUN, results=[SCORED], machine={"cpu": "Some CPU", "memory": "8.0 GB"})
    lines = markdown(run).splitlines()
    assert "| 4 | 50.00% | 9.45% to 90.55% | 100.00% | 34.24% to 100.00% | 25.00% |" in lines
    assert r"| 4 | 50.00% | 9.45% to 90.55% | 100.00% | \~2,000 | 2.00 | 5 |" in lines
    assert {"| Machine: memory | 8.0 GB |", "| Model SHA-256 | ab |", "binfeed bench set"} <= set(lines)
    assert "50.00%  9.45% to 90.55%  100.00%" in everywhere(run)[0]


def test_the_plots_have_the_intervals():
    plots = [each for each in run_sections(replace(RUN, results=[SCORED])) if isinstance(each, Plot)]
    assert [plot.bars[0].interval for plot in plots] == [(0.0945, 0.9055), (0.3424, 1.0), (), ()]


def test_a_plot_is_drawn_to_scale():
    def span(bar):
        image = plot_image(Plot("", [bar, Bar("", 10, "", verdict="PASS")]))
        columns = np.flatnonzero((np.asarray(image) == (0xB2, 0x18, 0x2B)).all(axis=2).any(axis=0))
        return pytest.approx(((columns[[0, -1]] - 20) / 60).tolist(), abs=0.05)

    assert span(Bar("", 4, "", verdict="FAIL")) == [0, 4]
    assert span(Bar("", 4, "", (3, 7), "FAIL")) == [3, 7]
    assert span(Bar("", np.inf, "", verdict="FAIL")) == [0, 10]


def test_top_5_is_left_out_for_a_few_classes():
    assert all("top-5" in text for text in everywhere(RUN))
    assert not any("top-5" in text for text in everywhere(OF_THREE_CLASSES))


def test_each_renderer_escapes_every_place_once():
    name = "<b>&|\x1b"
    sections = [
        Heading(name),
        Text(name, [name, name], "PASS"),
        Text(name, [name]),
        Table(name, [{name: name}], [name]),
    ]
    assert terminal_text(sections).count("<b>&|\\x1b") == 6
    assert as_markdown(sections).count(r"\<b\>\&\|\\x1b") == 10
    assert html(sections, "report").count("&lt;b&gt;&amp;|\\x1b") == 11


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ([{"backend": "openvino", "precision": "int8 (emulated)"}], ["", "OpenVINO INT8"]),
        ([{"backend": "msame", "precision": "unknown precision"}], ["", "msame"]),
        ([{"device": "cuda:0"}, {"backend": "torch"}], [" (cpu)", " (cuda:0)", "PyTorch float32"]),
        ([{"model": replace(RUN.model, name="a/b.onnx")}], [" (net.onnx)", " (b.onnx)"]),
        ([{}], [" (run 1)", " (run 2)"]),
    ],
)
def test_runs_are_named_by_what_tells_them_apart(changes, names):
    sides = [Side(path="run", checksums={}, record=replace(RUN, **each)) for each in [{}, *changes]]
    assert [name.removeprefix("ONNX Runtime float32") for name in run_differences.run_names(sides)] == names


def test_a_gpu_that_is_timed_a_call_at_a_time_is_told_from_one_that_overlaps():
    stages = dict.fromkeys(("h2d_ms", "compute_ms", "d2h_ms"), Spread(median=1, mean=1, min=1, max=1))
    overlapped, serial = (
        replace(RUN, results=[replace(SCORED, gpu=GpuTimes(enqueue_ms=None, overlapped=each, **stages))])
        for each in (True, False)
    )
    said = next(
        run_differences._speed_notes(overlapped, serial, run_differences.speed_ups(overlapped, serial))
    )
    assert said.endswith("compute overlapped, and the run host to host, one call at a time.")


def test_what_was_not_timed_gets_no_columns_and_no_panels():
    run = replace(RUN, results=[replace(SCORED, throughput=None, latency_ms=None)])
    assert not any("samples/s" in text or "p50" in text for text in everywhere(run))


def test_a_subset_is_in_the_title_and_the_caveats():
    subset = "subset of the dataset's 9 samples (--limit 2 --seed 0)"
    run = replace(RUN, batch_set=replace(RUN.batch_set, subset=subset))
    assert markdown(run).startswith("# net.onnx, on a subset\n")
    assert "net.onnx, on a subset" in figure_words(run)
    assert all(f"The figures are for a {subset}." in text for text in everywhere(run))
    assert not any("subset" in text for text in everywhere(RUN))


@pytest.mark.parametrize(
    ("kind", "is_said", "is_not"), [("image", "photos", "clips"), ("video", "clips", "photos")]
)
def test_a_demonstration_is_called_what_it_is(kind, is_said, is_not):
    run = replace(RUN, batch_set=replace(RUN.batch_set, demo=True, recipe={"kind": kind, "name": "mine"}))
    for text in everywhere(run):
        assert "Only a demonstration" in text
        assert is_said in text
        assert is_not not in text
