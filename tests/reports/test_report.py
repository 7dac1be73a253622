"""What a reader of the terminal, report.md and report.png is told."""

from dataclasses import replace
from pathlib import Path

import pytest

from binfeed.backends.timing import GpuTimes, Spread
from binfeed.evaluate.metrics.figures import Figure
from binfeed.reports import run_differences
from binfeed.reports.figures import run_figure
from binfeed.reports.run import markdown_report, run_summary
from tests.evaluate.test_run_folder import RUN

SCORED = replace(
    RUN.results[0],
    figures={
        "top1": Figure(0.5, (0.0945, 0.9055)),
        "top5": Figure(1.0, (0.3424, 1.0)),
        "mean_class_accuracy": Figure(0.25),
    },
)


def markdown(run):
    return "\n".join(markdown_report(run))


def figure_words(run):
    from matplotlib.text import Text

    return " ".join(text.get_text().replace("\n", " ") for text in run_figure(run).findobj(Text))


def everywhere(run):
    return [run_summary(run, folder=Path("run")), markdown(run), figure_words(run)]


def test_the_tables_have_intervals_and_the_record_has_the_machine():
    run = replace(RUN, results=[SCORED], machine={"cpu": "Some CPU", "memory": "8.0 GB"})
    lines = markdown(run).splitlines()
    assert "| 4 | 50.00% | 9.45% to 90.55% | 100.00% | 34.24% to 100.00% | 25.00% |" in lines
    assert r"| 4 | \~2,000 | 2.00 | - | - | 5 |" in lines
    assert {"| Machine: memory | 8.0 GB |", "| Model SHA-256 | ab |", "binfeed bench set"} <= set(lines)
    assert "50.00%  9.45% to 90.55%  100.00%" in everywhere(run)[0]


def test_the_figure_draws_the_intervals_in_percent():
    *_, accuracy = run_figure(replace(RUN, results=[SCORED])).axes
    ends = [end for line in accuracy.lines for end in line.get_ydata()]
    assert ends == pytest.approx([9.45, 90.55, 34.24, 100])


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
    assert "## Speed\n\nNot measured." in markdown(run)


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
    run = replace(RUN, batch_set=replace(RUN.batch_set, demo=True, recipe={"kind": kind}))
    for text in everywhere(run):
        assert "Only a demonstration" in text
        assert is_said in text
        assert is_not not in text
