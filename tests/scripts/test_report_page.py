"""report: several runs on one page."""

import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from binfeed.recipes.catalog import BUILT_IN
from tests.support.models import write_classifier
from tests.support.runs import scores_for, write_outputs, write_run
from tests.support.sets import write_arrays

HOSTILE = '<script>alert(1)</script>"><img src=//x>$\\frac{$\udce9'
LABELS = np.arange(40) % 4
PICTURES = np.random.default_rng(0).standard_normal((40, 3, 8, 8), np.float32)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, tag, attribute):
        return [found.get(attribute) for name, found in self.tags if name == tag]


@pytest.fixture
def write():
    names = (HOSTILE, "b", "c", "d")
    made = write_arrays(
        Path("set"), PICTURES, LABELS, batch_size=8, recipe=BUILT_IN["resnet18"].to_json(), class_names=names
    )
    facts = {"path": "set", "identity": made.identity, "recipe": dict(made.recipe)}

    def written(name, outputs, labels=LABELS, **fields):
        return write_outputs(
            name, outputs, labels, sources=made.sources, facts=facts, throughputs={8: 50}, **fields
        )

    return written


def test_a_classifier_s_page_is_whole_and_keeps_names_as_text(run, write):
    before, after = LABELS.copy(), LABELS.copy()
    before[1], after[LABELS == 0] = 3, 2
    runs = write("a", scores_for(before, 4)), write("b", scores_for(after, 4), backend=HOSTILE)
    good = write("c", scores_for(before, 4) * 2)
    said = run("report", *runs, good, "--max-drop", 10, "-o", "page.html", ok=False).stdout
    assert re.findall(r"^\w: (\w+)", said, re.MULTILINE) == ["FAIL", "PASS"]
    page = Page("page.html")
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert all(source.startswith("data:image/") for source in page.values("img", "src"))
    assert "<td>" not in page.text
    assert page.values("figure", "class") == ["lost"] * 10 + ["gained"]
    for fact in (
        "<script>alert(1)</script>",
        "ref: 3 d (98%)",
        "interpolation",
        "binfeed bench set -o b",
        "Machine: cpu",
    ):
        assert fact in page.text


def test_a_few_classes_get_a_confusion_matrix_below_the_first_sheet(run, write):
    before, after = LABELS.copy(), LABELS.copy()
    before[1], after[:12:4], after[3] = 3, 2, 9
    runs = write("a", scores_for(before)), write("b", scores_for(after))
    run("compare", *runs, "-o", "out", ok=False)
    assert {
        "| 1 b | 0 | 10 (+1) | 0 | 0 (-1) | 0 |",
        "| 3 d | 0 | 0 | 0 | 9 (-1) | 1 (+1) |",
    } <= set(Path("out/report.md").read_text().splitlines())
    run("report", *runs, "-o", "page.html")
    assert "Confusion matrix" in Path("page.html").read_text().partition("<h2>")[2]
    many = np.arange(40) % 11
    run("report", *(write(name, scores_for(many, 11), many) for name in "ab"), "-o", "page.html")
    assert "Confusion matrix" not in Page("page.html").text


def test_what_the_runs_share_is_said_once(run, write):
    shared = {"device_name": "Some CPU", "warnings": ["It was busy."]}
    write("a", scores_for(LABELS), **shared)
    write("b", scores_for(LABELS), backend="openvino", precision="int8", mismatches=["scale"], **shared)
    write("c", scores_for(LABELS), backend="onnxruntime", **shared)
    run("report", "a", "b", "c", "-o", "page.html")
    for text in (Page("page.html").text, run("compare", "a", "b", ok=False).stdout):
        assert (text.count("Some CPU"), text.count("It was busy.")) == (1, 1)
        assert "OpenVINO INT8: Mismatch allowed in scale." in text


def test_of_many_batch_sizes_the_first_sheet_has_the_deciding_and_the_fastest(run):
    speeds = {1: 101, 2: 102, 4: 904, 8: 108}
    right = dict.fromkeys(speeds, scores_for(LABELS))
    write_run("a", right, LABELS, throughputs=dict.fromkeys(speeds, 50))
    write_run("b", right | {2: scores_for(LABELS + 1)}, LABELS, throughputs=speeds)
    run("report", "a", "b", "-o", "page.html")
    sheet, _, rest = Path("page.html").read_text().partition("<h2>")
    assert [size for size, speed in speeds.items() if f">{speed}<" in sheet] == [2, 4]
    assert all(f">{speed}<" in rest for speed in speeds.values())


def test_with_a_gate_named_it_exits_by_the_worst_verdict(run, write):
    vectors = PICTURES.reshape(40, -1)
    ports = {"good": vectors * 1.01, "narrow": vectors[:, :9], "bad": vectors * 2}
    for name, outputs in {"a": vectors, **ports}.items():
        write(name, outputs, None)

    def exit_code(*words):
        return run("report", "a", *words, "-o", "page.html", ok=None).exit_code

    for count, code in enumerate([2, 0, 3, 1]):
        assert exit_code(*list(ports)[:count], "--max-error", 0.1) == code
    assert exit_code(*ports) == 0


def test_an_embedder_s_page_has_a_verdict_by_cosine(run, write):
    vectors = PICTURES.reshape(40, -1)
    run("report", write("a", vectors, None, task="embedding"), write("b", -vectors, None), "-o", "page.html")
    page = Page("page.html")
    assert "FAIL: the lowest cosine is -1" in page.text
    assert "100.00% of 10 nearest neighbours kept" in page.text
    assert len(page.values("img", "src")) == 2 + 8  # the plots, and the worst samples


def test_one_run_has_its_model_s_size_and_no_verdict(run, write):
    model = write_classifier(Path("m.onnx"))
    run("bench", "set", "--model", model, "--time-budget", 0, "-o", "a")
    run("report", "a", "-o", "page.html")
    page = Page("page.html")
    assert f"{model.stat().st_size / 1000:.1f} kB" in page.text
    assert not any(kind.startswith("verdict") for kind in filter(None, page.values("div", "class")))


def test_only_an_earlier_page_is_replaced_and_a_failure_leaves_none(run, write):
    write("a", scores_for(LABELS))
    Path("mine.html").write_text("<!DOCTYPE html>")
    assert "is not a page that report wrote" in run("report", "a", "-o", "mine.html", ok=False).stderr
    run("report", "a", "a", "-o", "page.html")
    run("report", "a", "missing", "-o", "page.html", ok=False)
    assert [path.name for path in Path().glob("*.html")] == ["mine.html"]
