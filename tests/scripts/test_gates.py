"""Exit code 0 from a gate means that it was checked and held."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import t

from binfeed.batches.class_names import imagenet_wnids
from binfeed.commands.compare import compare_runs
from binfeed.recipes.catalog import BUILT_IN
from binfeed.runtime.backends.timing import summarise
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.run import Result
from binfeed.verdict.run_folder import read_run
from tests.support.models import classifier_logits, write_classifier
from tests.support.runs import figure_of, judged, scores_for, write_outputs, write_run
from tests.support.sets import write_arrays

LABELS = np.arange(400) % 10
RIGHT = scores_for(LABELS)
RANDOM = np.random.default_rng(0)
VECTORS = RANDOM.standard_normal((60, 32), np.float32)
MAPS = RANDOM.standard_normal((12, 3, 8, 8), np.float32)


def printed(run, *flags):
    said = run("compare", "a", "b", *flags, ok=None)
    return said.exit_code, said.stdout


class TestInconclusive:
    def test_a_named_gate_that_cannot_be_judged(self, run):
        judged(VECTORS, VECTORS + 9)
        code, text = printed(run, "--max-drop", 1)
        assert (code, "because the samples have no labels" in text) == (3, True)
        assert printed(run, "--max-latency", 5)[0] == printed(run, "--max-slowdown", 5)[0] == 3

    def test_labelled_runs_without_a_top1(self):
        a, b = (write_run(name, {8: RIGHT}, LABELS, no_accuracy_reason="it is narrow") for name in "ab")
        assert compare_runs(a, b).verdict == "INCONCLUSIVE"

    def test_labels_that_were_diagnosed_as_wrong(self, run):
        labels = np.arange(2000) // 20  # sorted, so that a shift by one costs only five points
        write_arrays(Path("set"), np.arange(2000, dtype=np.float32)[:, None], labels, batch_size=2000)
        for name in "ab":
            np.save("scores.npy", scores_for(np.roll(labels, 1), 100))
            run("score", "scores.npy", "--batches", "set", "-o", name)
        code, text = printed(run)
        assert (code, "far better if the rows are shifted" in text) == (3, True)

    def test_an_output_that_the_run_lacks(self):
        assert judged({"x": VECTORS, "y": VECTORS}, {"x": VECTORS}, max_error=1).verdict == "INCONCLUSIVE"
        assert judged({"x": VECTORS, "y": VECTORS}, {"x": -VECTORS}, max_error=1).verdict == "FAIL"

    @pytest.mark.parametrize("other", [{}, {"mask": MAPS[:, :, :4]}])
    def test_agreement_beside_an_output_that_cannot_be_compared(self, other):
        comparison = judged({"y": VECTORS[:12], "mask": MAPS}, {"y": VECTORS[:12], **other}, min_agreement=50)
        assert comparison.verdict == "INCONCLUSIVE"

    def test_features_against_tokens(self):
        before, after = ({"y": VECTORS[:12], "features": each} for each in (VECTORS[:12], MAPS))
        assert judged(before, after, max_error=1).verdict == "INCONCLUSIVE"

    @pytest.mark.parametrize("gate", [{"max_error": 0.15}, {"min_cosine": 0.9}])
    @pytest.mark.parametrize("shape", [(12, 8, 8), (12, 1)])
    def test_class_numbers_that_lie_near_each_other(self, gate, shape):
        numbers = np.full(shape, 13)
        assert judged(numbers, numbers + 1, **gate).verdict == "INCONCLUSIVE"
        assert judged(numbers, numbers, **gate).verdict == "PASS"

    @pytest.mark.parametrize("gate", [{"max_error": 0.15}, {"min_cosine": 0.9}])
    @pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
    def test_a_detector_s_boxes_that_hide_its_scores(self, gate, axes):
        table = np.random.default_rng(1).random((5, 10, 50), np.float32)
        table[:, :4] *= 640
        blind = np.where(np.arange(10)[:, None] < 4, table, np.float32(0))
        table, blind = table.transpose(axes).copy(), blind.transpose(axes).copy()
        assert judged(table, blind, **gate).verdict == "INCONCLUSIVE"
        assert judged(table, table.astype(np.float16), **gate).verdict == "PASS"

    def test_a_time_without_the_copies_against_one_with_them(self):
        a = write_run("a", {8: RIGHT}, LABELS, throughputs={8: 100})
        b = write_run("b", {8: RIGHT}, LABELS, throughputs={8: 100}, timed_by="tool, compute only")
        verdicts = [compare_runs(*runs, Gates(max_slowdown=2)).verdict for runs in ((a, b), (b, a))]
        assert verdicts == ["INCONCLUSIVE", "PASS"]

    def test_agreement_on_an_output_without_classes(self):
        boxes = MAPS[:, 0]
        assert judged(boxes, boxes, min_agreement=1).verdict == "INCONCLUSIVE"


@pytest.mark.parametrize("command", ["bench", "score"])
def test_copies_of_a_sample_count_once(run, command):
    data = np.tile(MAPS[:4], (100, 1, 1, 1))
    logits = classifier_logits(data)
    write_arrays(Path("set"), data, logits.argmax(1), batch_size=64)
    np.save("scores.npy", logits)
    words = {
        "bench": ["set", "--model", write_classifier("m.onnx"), "--time-budget", 0],
        "score": ["scores.npy", "--batches", "set"],
    }
    for name in "ab":
        run(command, *words[command], "-o", name)
    assert read_run(Path("a")).run.results[0].figures["top1"].interval[0] == pytest.approx(
        0.51, abs=0.01
    )  # of 4
    comparison = compare_runs(Path("a"), Path("b"))
    assert (comparison.distinct_samples, comparison.verdict) == (4, "INCONCLUSIVE")


def test_samples_that_only_the_port_s_preprocessor_makes_equal_all_count(run):
    data = np.random.default_rng(1).standard_normal((600, 3, 8, 8), np.float32)
    labels, blanked = classifier_logits(data).argmax(1), data.copy()
    blanked[:100] = 0
    for name, tensors in {"a": data, "b": blanked}.items():
        write_arrays(Path(f"set-{name}"), tensors, labels, batch_size=64)
        run("bench", f"set-{name}", "--model", write_classifier("m.onnx"), "--time-budget", 0, "-o", name)
    comparison = compare_runs(Path("a"), Path("b"), Gates(max_drop=5))
    assert (comparison.distinct_samples, comparison.verdict) == (600, "FAIL")


def test_a_failed_rerun_leaves_no_earlier_pass(run):
    judged(RIGHT, RIGHT * 2, LABELS)
    assert printed(run, "-o", "out")[0] == 0
    Path("b/outputs/bs8.npy").write_bytes(b"")
    Path("out/mine.txt").touch()
    assert printed(run, "-o", "out")[0] == 1
    assert [path.name for path in Path("out").iterdir()] == ["mine.txt"]


class TestDistance:
    def test_one_sample_of_one_output_decides(self):
        damaged = VECTORS.copy()
        damaged[41] *= 1.1
        both = {"x": MAPS.repeat(5, 0), "y": VECTORS}, {"y": damaged, "x": MAPS.repeat(5, 0)}
        assert judged(*both, max_error=0.101).verdict == "PASS"
        [gate] = judged(*both, max_error=0.099).gates
        assert (gate.verdict, "in y for 41" in gate.finding) == ("FAIL", True)

    def test_the_cosine_ignores_scale_and_the_worst_gate_decides(self):
        assert judged(VECTORS, VECTORS * 3, min_cosine=0.9999).verdict == "PASS"
        assert judged(VECTORS, VECTORS * 3, min_cosine=0.9999, max_error=1).verdict == "FAIL"
        assert judged(VECTORS, VECTORS + 0.1, min_cosine=0.9999).verdict == "FAIL"

    def test_naming_one_replaces_the_default_on_top1(self):
        assert [gate.gate for gate in judged(RIGHT, RIGHT, LABELS, max_error=1).gates] == ["--max-error"]

    @pytest.mark.parametrize(("logits", "task"), [(VECTORS, "classification"), (MAPS, "segmentation")])
    def test_logits_meet_probabilities_as_probabilities(self, logits, task):
        assert judged(logits, softmax(logits, axis=1), max_error=1e-5, task=task).verdict == "PASS"
        assert judged(softmax(logits, axis=1), logits * 2, max_error=1e-2, task=task).verdict == "FAIL"
        assert judged(logits, softmax(logits, axis=1), max_error=1e-5).verdict == "FAIL"  # as a tensor

    def test_a_flat_output_takes_the_other_s_shape(self):
        gates = {"max_error": 0, "min_agreement": 99, "task": "segmentation"}
        assert judged(MAPS, MAPS.reshape(12, -1), **gates).verdict == "PASS"

    def test_anything_differs_from_a_reference_of_zeros(self, run):
        assert judged(VECTORS * 0, VECTORS * 1e-9, max_error=1000).verdict == "FAIL"
        assert printed(run, "-o", "out")[0] == 3
        assert json.loads(Path("out/comparison.json").read_text())["rows"][0]["outputs"]["worst_error"] > 1000


@pytest.mark.parametrize(("changed", "verdict"), [(0, "PASS"), (8, "INCONCLUSIVE"), (20, "FAIL")])
def test_agreement_is_judged_by_its_interval(changed, verdict):
    port = scores_for((LABELS + (np.arange(400) < changed)) % 10)
    assert judged(RIGHT, port, min_agreement=98).verdict == verdict


def test_a_map_agrees_by_its_pixels_with_the_sample_as_the_unit(run):
    port = MAPS + 0.3 * RANDOM.standard_normal(MAPS.shape, np.float32)
    before, after = MAPS.argmax(1), port.argmax(1)
    shares = (before == after).mean(axis=(1, 2))
    segmented = partial(judged, task="segmentation")
    [output] = segmented(MAPS, port, min_agreement=50).worst.each_output
    assert output.agreement.interval == pytest.approx(
        t.interval(0.95, 11, shares.mean(), shares.std(ddof=1) / 12**0.5)
    )
    ious = [((before == n) & (after == n)).sum() / ((before == n) | (after == n)).sum() for n in range(3)]
    assert output.shares["mean IoU against the reference"] == pytest.approx(np.mean(ious))
    assert segmented(MAPS, before, min_agreement=99).verdict == "PASS"  # a port that gives classes' numbers
    assert segmented(MAPS[:9], MAPS[:9], min_agreement=50).verdict == "INCONCLUSIVE"

    made = write_arrays(Path("set"), MAPS, batch_size=4, recipe=BUILT_IN["resnet18"].to_json())
    for name, outputs in {"a": MAPS, "b": port}.items():
        write_outputs(name, outputs, sources=made.sources, facts={"path": "set", "identity": made.identity})
    assert printed(run, "--task", "segmentation", "--min-agreement", 99, "-o", "out")[0] == 1
    assert "worst.png" in json.loads(Path("out/comparison.json").read_text())["files"]


def test_the_neighbours_kept_are_those_of_a_plain_search():
    vectors = RANDOM.standard_normal((1000, 2500), np.float32)  # more than one chunk
    port = vectors + RANDOM.standard_normal(vectors.shape, np.float32) / 2

    def nearest(rows):
        unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return map(set, np.argsort(-unit @ unit.T)[:, 1:11])

    expected = np.mean([len(a & b) / 10 for a, b in zip(nearest(vectors), nearest(port), strict=True)])
    assert judged(vectors, port).worst.each_output[0].shares == {}  # they may be logits
    assert judged(vectors, port, task="embedding").worst.each_output[0].shares == {
        "of 10 nearest neighbours kept": pytest.approx(expected, abs=1e-3)
    }


@pytest.mark.parametrize(
    ("seconds", "gates", "verdict"),
    [
        ([0.01] * 9, {"max_slowdown": 1.1}, "PASS"),
        ([0.05] * 9, {"max_slowdown": 1.1}, "FAIL"),
        ([0.008, 0.012] * 5, {"max_slowdown": 1.1}, "INCONCLUSIVE"),
        ([0.008, 0.012] * 5, {"max_slowdown": 2}, "PASS"),
        ([0.01] * 9, {"max_latency_ms": 10.1}, "PASS"),
        ([0.01] * 9, {"max_latency_ms": 9.9}, "FAIL"),
        ([0.008, 0.012] * 5, {"max_latency_ms": 9.9}, "INCONCLUSIVE"),
        ([0.01] * 2, {"max_latency_ms": 99}, "INCONCLUSIVE"),
    ],
)
def test_speed_gates(seconds, gates, verdict):
    result = Result(batch_size=8, samples=400, throughput=800, latency_ms=summarise([0.01] * 9))
    slower = replace(result, throughput=8 / np.mean(seconds), latency_ms=summarise(seconds))
    a, b = (
        write_run("a", {8: RIGHT}, LABELS, results=[result]),
        write_run("b", {8: RIGHT}, LABELS, results=[slower]),
    )
    comparison = compare_runs(a, b, Gates(**gates))
    assert (comparison.verdict, len(comparison.gates)) == (verdict, 2)  # --max-drop still applies


class TestWhatTop1Hides:
    def test_a_lost_class_that_is_too_small_to_fail_on(self, run):
        labels = np.minimum(np.arange(2000) // 3, 1)
        assert judged(scores_for(labels), scores_for([1] * 2000), labels).verdict == "PASS"
        assert "lost every sample that the reference gets right of 0 (3 of 3)" in printed(run, "-o", "out")[1]
        assert "| 0 | 3 | 3 | 0 |" in Path("out/report.md").read_text()

    def test_changes_that_cancel(self, run):
        rows = np.arange(400)
        judged(scores_for((LABELS + (rows < 30)) % 10), scores_for((LABELS + (rows >= 370)) % 10), LABELS)
        assert "30 gained cancel against 30 lost" in printed(run)[1]

    def test_clipped_outputs_and_their_ties(self, run):
        logits = RANDOM.standard_normal((400, 10), np.float32) * 3
        judged(logits, logits.clip(-9, 2), logits.argmax(1))
        text = printed(run)[1]
        assert ("looks clipped" in text, "tie for first place" in text) == (True, True)

    def test_rounding_hides_nothing(self, run):
        logits = RANDOM.standard_normal((400, 10), np.float32) * 3
        comparison = judged(logits, logits.astype(np.float16), logits.argmax(1))
        assert (comparison.worst.outputs.clipped, comparison.worst.cautions) == (0, [])

    def test_a_part_of_imagenet_is_also_scored_among_its_own_classes(self, run):
        names = imagenet_wnids()
        write_arrays(Path("set"), MAPS[:4], np.array([7, 7, 9, 9]), batch_size=4, class_names=names)
        scores = scores_for([7, 9, 9, 9], 1000)
        scores[:3, 500] = 8
        np.save("scores.npy", scores)
        said = run("score", "scores.npy", "--batches", "set", "-o", "run").stdout
        [result] = read_run(Path("run")).run.results
        assert (figure_of(result), figure_of(result, "top1_among_classes"), "alone is 75.00%" in said) == (
            0.25,
            0.75,
            True,
        )
        assert [(each.name, each.right) for each in result.worst_classes] == [("cock", 0), ("ostrich", 1)]
        write_arrays(Path("own"), MAPS[:4], np.array([0, 0, 1, 1]), batch_size=4, class_names=("ant", "bee"))
        assert "ImageNet-R" not in run("score", "scores.npy", "--batches", "own", "-o", "run").stdout
