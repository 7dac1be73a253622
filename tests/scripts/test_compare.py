"""compare, on runs with chosen outputs."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from binfeed.commands.compare import compare_runs
from binfeed.recipes.catalog import BUILT_IN
from tests.support.runs import scores_for, write_run
from tests.support.sets import snapshot, write_arrays

LABELS = np.arange(400) % 10
RIGHT = scores_for(LABELS)


@pytest.fixture
def a():
    return write_run("a", {8: RIGHT}, LABELS)


@pytest.fixture
def refusal(run):
    def refused(*args):
        result = run("compare", *(args or ("a", "b")), ok=False)
        assert (result.exit_code, result.stdout) == (1, "")
        return result.stderr

    return refused


def wrong(rows, by=1):
    classes = LABELS.copy()
    classes[rows] += by
    return scores_for(classes % 10)


@pytest.mark.parametrize(
    ("lost", "code", "words"),
    [
        (0, 0, "PASS: a top-1 drop of more than 1 point is ruled out."),
        (1, 3, "About 677 samples in all would settle it, as PASS"),
        (4, 3, "no practical number of samples"),
        (6, 3, "About 1,600 samples in all would settle it, as FAIL"),
        (40, 1, "FAIL: a top-1 drop of more than 1 point is established."),
    ],
)
def test_verdicts_and_exit_codes(run, a, lost, code, words):
    result = run("compare", a, write_run("b", {8: wrong(slice(lost))}, LABELS), ok=not code)
    assert result.exit_code == code
    assert words in result.stdout


def test_samples_are_paired_by_source_whatever_the_order():
    order = np.random.default_rng(0).permutation(400)
    before, after = wrong([0, 1, 2]), wrong([2, 3, 4, 5, 6], by=2)
    a = write_run("a", {8: before}, LABELS)
    (row,) = compare_runs(a, write_run("b", {8: after[order]}, LABELS[order], sources=map(str, order))).rows
    assert (row.changed, row.figure.lost, row.figure.gained, row.figure.difference) == (7, 4, 2, -0.005)
    assert (row.figure.reference, row.figure.run) == (397 / 400, 395 / 400)
    assert row.outputs == compare_runs(a, write_run("c", {8: after}, LABELS)).rows[0].outputs


def test_each_size_meets_its_own_or_the_first_and_the_worst_decides():
    a = write_run("a", {8: RIGHT, 1: wrong(slice(40))}, LABELS)
    comparison = compare_runs(
        a, write_run("b", {1: wrong(slice(40)), 4: wrong(slice(40)), 8: wrong([0])}, LABELS)
    )
    judged = [(row.batch_size, row.reference_batch_size, row.figure.verdict) for row in comparison.rows]
    assert judged == [(1, 1, "PASS"), (4, 8, "FAIL"), (8, 8, "INCONCLUSIVE")]
    assert (comparison.verdict, comparison.worst.batch_size) == ("FAIL", 4)


def test_an_end_near_the_limit_shows_which_side_it_is_on(run):
    for name in "ab":
        write_run(name, {8: RIGHT[:380]}, LABELS[:380])
    assert "-1.001 to +1.001" in run("compare", "a", "b", ok=False).stdout


@pytest.mark.parametrize(("label_shift", "offset"), [(0, 1), (1, 0)])
def test_a_background_class_is_lined_up_either_way_round(a, label_shift, offset):
    wide = np.hstack([np.full((400, 1), -9, np.float32), RIGHT])
    wide[5, 0] = 9
    b = write_run("b", {8: wide}, LABELS + label_shift, label_offset=offset)
    for comparison, moves in ((compare_runs(a, b), (1, 0)), (compare_runs(b, a), (0, 1))):
        (row,) = comparison.rows
        assert (row.changed, (row.figure.lost, row.figure.gained), row.outputs.largest) == (1, moves, 0)
        assert "background class" in comparison.notes[0]


def test_other_widths_compare_predictions_only(a):
    comparison = compare_runs(a, write_run("b", {8: scores_for(LABELS, 16)}, LABELS))
    assert (comparison.verdict, comparison.rows[0].outputs) == ("PASS", None)
    assert "only predictions are compared" in comparison.notes[0]


def test_logits_against_probabilities_is_said(run, a):
    result = run("compare", a, write_run("b", {8: softmax(RIGHT, axis=1).astype(np.float16)}, LABELS))
    assert "The reference gives logits and the run probabilities" in result.stdout


def test_without_labels_a_classifier_is_judged_by_agreement(run):
    write_run("a", {8: scores_for(LABELS, 1000)}, None)
    write_run("b", {8: scores_for(wrong([3]).argmax(axis=1) + 1, 1001)}, None)
    result = run("compare", "a", "b", "--task", "classification", "-o", "report", ok=False)
    assert "INCONCLUSIVE: 99.75% of the predictions agree" in result.stdout
    assert json.loads(Path("report/comparison.json").read_text())["verdict"] == "INCONCLUSIVE"
    assert Path("report/changed.csv").read_text("utf-8-sig").splitlines()[1] == "'3,8,changed,,3,4,,,"


def test_untrained_models_never_pass_a_default_gate(run, a, refusal):
    for name in "bc":
        write_run(name, {8: RIGHT}, LABELS, untrained=True)
    said = run("compare", "b", "c", ok=False).stdout
    assert "INCONCLUSIVE: the models are untrained" in said
    assert "PASS" not in said
    assert "The model of b is untrained" in refusal("a", "b")
    assert "The model of b is untrained" in refusal("b", "a")


def test_a_reference_with_no_accuracy_to_lose_is_inconclusive(run):
    chance = scores_for(np.arange(400) // 40)
    a, b = (write_run(name, {8: chance}, LABELS) for name in "ab")
    said = run("compare", a, b, ok=False)
    assert (said.exit_code, "INCONCLUSIVE: the reference's top-1 is only 10.00%" in said.stdout) == (3, True)


def test_a_demonstration_or_a_run_with_itself_is_no_bare_pass(run, a):
    shutil.copytree(a, "copy")
    said = run("compare", a, "copy", "--max-error", 1, ok=False).stdout
    assert "INCONCLUSIVE: this is one run against itself" in said
    write_run("b", {8: RIGHT}, LABELS, facts={"demo": True})
    assert "PASS (only a demonstration):" in run("compare", a, "b").stdout


@pytest.mark.parametrize(
    ("outputs", "labels", "sources", "words"),
    [
        ({8: RIGHT[:392]}, LABELS[:392], None, "only in a: 8 samples (392, 393, 394 and 5 more)"),
        ({8: RIGHT}, LABELS, [f"val/{n}" for n in range(400)], "make both batch sets from one folder"),
        ({8: RIGHT}, LABELS, ["0"] * 400, "more than once"),
        ({8: RIGHT}, [5, *LABELS[1:]], None, "different labels to 1 of 400 samples:\n  0  0 in a, 5 in b"),
        ({8: RIGHT}, LABELS + 1, None, "Every label differs by 1"),
        ({8: RIGHT}, None, None, "a has labels and b has none"),
        ({8: RIGHT, 1: None}, LABELS, None, "b stores no outputs at batch size 1"),
        ({8: RIGHT[:5]}, LABELS, None, "not a row of scores for each sample"),
        ({8: RIGHT * np.nan}, LABELS, None, "NaN or infinite outputs"),
    ],
)
def test_what_cannot_be_compared_is_refused(a, refusal, outputs, labels, sources, words):
    write_run("b", outputs, labels, sources=sources)
    assert words in refusal("a", "b", "-o", "report")
    assert not Path("report").exists()


@pytest.mark.parametrize("points", ["-1", "nan", "100", "1%"])
def test_a_senseless_limit_is_wrong_usage(run, points):
    assert run("compare", "a", "b", "--max-drop", points, ok=False).exit_code == 2


def test_speed_ups_and_their_doubts():
    a = write_run("a", {1: RIGHT, 8: RIGHT}, LABELS, throughputs={1: 10, 8: 50})

    def against(sizes=(8, 64), **fields):
        fields.setdefault("throughputs", dict.fromkeys(sizes, 125))
        comparison = compare_runs(a, write_run("b", dict.fromkeys(sizes, RIGHT), LABELS, **fields))
        return {each.batch_size: each.ratio for each in comparison.speed_ups}, " ".join(comparison.notes)

    assert against() == ({8: 2.5}, "")
    assert against(throughputs={}) == ({}, "No speed-up: the run has no timings.")
    assert against(sizes=[2]) == ({}, "No speed-up: the runs timed no batch size in common.")
    assert "different machines" in against(machine={"cpu": "two"})[1]
    assert "may differ" in against(machine={})[1]
    assert "the run by msame's own clock" in against(backend="msame", timed_by="tool")[1]


def test_a_speed_up_says_when_only_one_time_leaves_out_the_copies():
    timed = {"throughputs": {8: 50}}
    whole = write_run("whole", {8: RIGHT}, LABELS, **timed)
    npu = write_run("npu", {8: RIGHT}, LABELS, backend="ais_bench", timed_by="tool, compute only", **timed)
    assert "too high: the run's time is ais_bench's compute" in " ".join(compare_runs(whole, npu).notes)
    assert "too low: the reference's time is ais_bench's compute" in " ".join(compare_runs(npu, whole).notes)
    assert "copies" not in " ".join(compare_runs(npu, npu).notes)


def test_what_differs_is_named():
    def recipe(side, *more):
        return {"recipe": {"pipeline": [*more, {"type": "Crop", "size": side}, {"type": "Pack"}]}}

    a = write_run("a", {8: RIGHT}, LABELS, facts=recipe(224))
    b = write_run("b", {8: RIGHT}, LABELS, facts=recipe(256, {"type": "Flip"}), precision="float16")
    assert [(each.what, each.reference, each.run) for each in compare_runs(a, b).differences] == [
        ("precision", "float32", "float16"),
        ("recipe pipeline", "Crop, Pack", "Flip, Crop, Pack"),
        ("recipe pipeline Crop size", "224", "256"),
    ]


def test_the_report_repeats_and_replaces_only_its_own_files(run, refusal):
    names = ["=cat", "dog|<b>", "猫", *"3456789"]
    pictures = np.zeros((400, 3, 8, 8), np.float32)
    recipe = BUILT_IN["resnet18"].to_json()
    made = write_arrays(
        Path("work/set"), pictures, LABELS, batch_size=64, recipe=recipe, class_names=tuple(names)
    )
    a = write_run("work/runs/a", {8: RIGHT}, LABELS, facts={"path": "set", "identity": made.identity})
    b = write_run("my b", {8: wrong([0, 1])}, LABELS, backend="x|<b>")
    out = Path("report")
    out.mkdir()
    (out / "mine.txt").write_text("mine")
    run("compare", a, b, "--max-drop", 5, "-o", out)

    assert (out / "changed.csv").read_bytes().startswith(b"\xef\xbb\xbfsource,")
    assert list(csv.reader((out / "changed.csv").read_text("utf-8-sig").splitlines()))[1:] == [
        ["'0", "8", "lost", "0", "0", "1", "'=cat", "'=cat", "dog|<b>"],
        ["'1", "8", "lost", "1", "1", "2", "dog|<b>", "dog|<b>", "猫"],
    ]
    report, record = (out / "report.md").read_text(), json.loads((out / "comparison.json").read_text())
    assert (record["verdict"], record["rows"][0]["top1"]["lost"]) == ("PASS", 2)
    assert sorted(snapshot(out)) == sorted([*record["files"], "mine.txt"])
    assert "changed.png" in record["files"]
    assert "<b>" not in report
    for fact in (made.identity, record["run"]["checksums"]["outputs/bs8.npy"], record["command"]):
        assert fact in report

    shutil.rmtree("work/set")
    write_arrays(Path("work/set"), pictures + 1, LABELS, batch_size=64, recipe=recipe)
    assert "No contact sheet" in run(*shlex.split(record["command"])[1:]).stdout
    assert sorted(snapshot(out)) == ["changed.csv", "comparison.json", "mine.txt", "report.md", "report.png"]

    (out / "changed.png").write_text("mine")
    before = snapshot(Path())
    assert "changed.png exists" in refusal(a, b, "-o", out)
    assert "not a file of an earlier comparison" in refusal(a, b, "-o", a)
    assert "is not a folder" in refusal(a, b, "-o", out / "mine.txt")
    assert "lies in the batch set" in refusal(a, b, "-o", "work/set/report")
    assert snapshot(Path()) == before
