"""With no gate named, a task brings its own, and a PASS proves something."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import binfeed
from binfeed.commands.compare import compare_runs
from binfeed.core.doubts import LEFT_OUT, Caveat
from binfeed.core.errors import BinfeedError
from binfeed.runtime.models.calibration_samples import SAMPLES_KEY, fingerprints
from binfeed.runtime.models.onnx import CLASSES_KEY, TASK_KEY
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.run_folder import read_run
from binfeed.verdict.tasks.statistics import Pairs, establishes_drop
from tests.support.images import class_folders
from tests.support.models import write_classifier, write_graph
from tests.support.runs import figure_of, judged, scores_for, write_outputs, write_run
from tests.support.sets import write_arrays

LABELS = np.arange(400) % 10
RIGHT = scores_for(LABELS)
VECTORS = np.random.default_rng(0).standard_normal((400, 32), np.float32)
MAPS = np.random.default_rng(1).standard_normal((40, 5, 8, 8), np.float32)
ROUNDED = np.float32(1 + 1e-6)


def decided(comparison):
    gate = comparison.deciding_gates[0]
    return gate.verdict, gate.gate, gate.limit


class TestTheTask:
    @pytest.mark.parametrize(
        ("task", "outputs", "labels", "gate"),
        [
            (None, RIGHT, LABELS, ("--max-drop", 1)),
            ("classification", RIGHT, None, ("--min-agreement", 99)),
            ("segmentation", MAPS, None, ("--min-agreement", 99)),
            ("embedding", VECTORS, None, ("--min-cosine", 0.99)),
            ("embedding", VECTORS, LABELS, ("--min-cosine", 0.99)),
        ],
    )
    def test_brings_its_gate(self, task, outputs, labels, gate):
        assert decided(judged(outputs, outputs * 2, labels, task=task)) == ("PASS", *gate)
        assert decided(judged(outputs, -outputs, labels, task=task)) == ("FAIL", *gate)

    @pytest.mark.parametrize("outputs", [RIGHT, MAPS, MAPS[:, :3]])
    def test_is_never_decided_by_a_shape(self, outputs):
        comparison = judged(outputs, outputs * 2)
        assert (comparison.task, comparison.verdict) == ("tensor", "INCONCLUSIVE")
        assert "--task" in comparison.deciding_gates[0].finding

    def test_comes_from_the_option_then_either_model_then_the_labels(self):
        def task(named, of_reference, of_run):
            a = write_outputs("a", RIGHT, LABELS, task=of_reference)
            return compare_runs(a, write_outputs("b", RIGHT, LABELS, task=of_run), Gates(task=named)).task

        assert task("tensor", "embedding", "classification") == "tensor"
        assert task(None, "embedding", None) == task(None, None, "embedding") == "embedding"
        assert task(None, None, None) == "classification"
        with pytest.raises(BinfeedError, match="Choose one with --task"):
            task(None, "embedding", "classification")

    def test_of_one_run_cannot_hide_a_drop_of_the_other_s_top1(self, run):
        write_arrays(Path("set"), VECTORS, LABELS, batch_size=400)
        for name, scores, flags in [("a", RIGHT, []), ("b", RIGHT[:, ::-1], ["--task", "embedding"])]:
            np.save("scores.npy", scores)
            run("score", "scores.npy", "--batches", "set", "-o", name, *flags)
        assert "Choose one with --task" in run("compare", "a", "b", ok=False).stderr
        said = run("compare", "a", "b", "--task", "classification", "--max-error", 9, ok=False).stderr
        assert "Repeat the run with --task classification" in said

    @pytest.mark.parametrize(("name", "task"), [("scores", "classification"), ("features", "tensor")])
    def test_of_a_model_is_that_of_its_first_output(self, run, name, task):
        write_arrays(Path("set"), VECTORS[:4])
        nodes = [onnx.helper.make_node("Neg", ["x"], [each]) for each in ("scores", "features")]
        rows, metadata = ("float32", ["N", 32]), {TASK_KEY: "classification"}
        write_graph(
            "m.onnx", nodes, inputs={"x": rows}, outputs={"scores": rows, "features": rows}, metadata=metadata
        )
        run("bench", "set", "--model", "m.onnx", "--output-name", name, "--time-budget", 0, "-o", "run")
        assert read_run(Path("run")).run.task == task

    def test_that_cannot_read_the_output_is_refused(self):
        with pytest.raises(BinfeedError, match="--task segmentation does not fit"):
            judged(VECTORS, VECTORS, task="segmentation")

    @pytest.mark.parametrize(("channels", "verdict"), [(1, "INCONCLUSIVE"), (3, "INCONCLUSIVE"), (5, "PASS")])
    def test_must_be_named_for_agreement_on_what_may_be_a_picture(self, channels, verdict):
        maps = MAPS[:, :channels]
        assert judged(maps, maps / 100, min_agreement=99).verdict == verdict
        assert judged(maps, maps / 100, min_agreement=99, task="segmentation").verdict == "PASS"

    @pytest.mark.parametrize("command", ["bench", "score"])
    def test_of_an_onnx_file_is_recorded_in_its_run(self, run, command):
        write_arrays(Path("set"), MAPS[:4, :3], LABELS[6:10])
        model = onnx.load(write_classifier("m.onnx"))
        onnx.helper.set_model_props(model, {TASK_KEY: "embedding"})
        onnx.save(model, "m.onnx")
        np.save("scores.npy", RIGHT[:4])
        given = {"bench": ["set", "--time-budget", 0], "score": ["scores.npy", "--batches", "set"]}[command]
        for flags, task in (([], "embedding"), (["--task", "classification"], "classification")):
            run(command, *given, "--model", "m.onnx", "-o", "run", *flags)
            made = read_run(Path("run")).run
            assert (made.task, figure_of(made.results[0]) is None) == (task, task == "embedding")


class TestEqualToRounding:
    @pytest.mark.parametrize("task", [None, "classification", "embedding"])
    def test_passes_every_task_on_30_distinct_samples(self, task):
        assert judged(VECTORS[:30], VECTORS[:30] * ROUNDED, task=task).verdict == "PASS"
        [gate] = judged(VECTORS[:29], VECTORS[:29] * ROUNDED, task=task).gates
        assert (gate.verdict, "needs 30 distinct samples, not 29" in gate.finding) == ("INCONCLUSIVE", True)

    def test_is_not_float16_s(self):
        assert judged(VECTORS, VECTORS.astype(np.float16)).verdict == "INCONCLUSIVE"

    @pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
    @pytest.mark.parametrize(("channels", "factor"), [(slice(2, 4), 0.5), (slice(4, None), 0.99)])
    def test_holds_in_each_channel_of_a_detector(self, axes, channels, factor):
        table = np.random.default_rng(0).random((40, 9, 100), np.float32)
        table *= np.float32([600, 600, 60, 60, 1, 1, 1, 1, 1])[:, None]
        port = table.copy()
        port[:, channels] *= factor
        table, port = (each.transpose(axes).copy() for each in (table, port))
        assert (judged(table, table * ROUNDED).verdict, judged(table, port).verdict) == (
            "PASS",
            "INCONCLUSIVE",
        )

    def test_is_exact_for_class_numbers(self):
        numbers = np.arange(40)[:, None] + 100_000
        assert (judged(numbers, numbers).verdict, judged(numbers, numbers + 1).verdict) == (
            "PASS",
            "INCONCLUSIVE",
        )

    def test_proves_nothing_of_a_constant_output(self):
        [gate] = judged(VECTORS[[0] * 40], VECTORS[[0] * 40]).gates
        assert (gate.verdict, "every sample the same output" in gate.finding) == ("INCONCLUSIVE", True)


class TestWhereTheDefaultGateIsBlind:
    @pytest.mark.parametrize(
        ("task", "outputs", "labels"),
        [
            ("classification", VECTORS[:, :2] + [9, 0], np.arange(400) // 360),
            ("classification", VECTORS[:, :2] + [9, 0], None),
            ("segmentation", MAPS + np.eye(5)[0, :, None, None] * 20, None),
        ],
    )
    def test_a_reference_of_one_class_passes_only_its_equal(self, task, outputs, labels):
        [gate] = judged(outputs, outputs[[0] * len(outputs)], labels, task=task).gates
        assert (gate.verdict, "predicts only one class" in gate.finding) == ("INCONCLUSIVE", True)
        assert judged(outputs, outputs, labels, task=task).verdict == "PASS"

    def test_embeddings_that_are_all_alike(self):
        assert judged(VECTORS + 50, VECTORS[::-1] + 50, task="embedding").verdict == "INCONCLUSIVE"

    def test_a_sigmoid_that_overshoots_is_still_a_probability(self):
        masks = np.random.default_rng(0).random((40, 1, 16, 16), np.float32)
        over = np.where(masks == masks.max(), np.float32(1.0000001), masks)
        assert judged(over, over**2, task="segmentation").verdict == "FAIL"
        assert judged(over, masks.astype(np.float16), task="segmentation").verdict == "PASS"


class TestEveryOutput:
    @pytest.mark.parametrize("gates", [{}, {"max_drop": 5}, {"min_agreement": 90}])
    def test_that_the_task_does_not_read_is_a_tensor(self, gates):
        def verdict(**others):
            return judged({"y": RIGHT, "box": VECTORS}, {"y": RIGHT, **others}, LABELS, **gates).verdict

        assert verdict(box=VECTORS * ROUNDED) == "PASS"
        assert verdict(box=VECTORS * 0) == verdict() == "INCONCLUSIVE"

    def test_is_judged_by_a_named_distance(self):
        both = {"y": RIGHT, "box": VECTORS}, {"y": RIGHT, "box": VECTORS * 1.05}
        assert [judged(*both, LABELS, max_error=limit).verdict for limit in (0.1, 0.01)] == ["PASS", "FAIL"]


class TestWhateverWasNamed:
    def test_an_established_drop_fails(self):
        """Clipped logits stay near, and lose their order."""
        logits = RIGHT + 5 + VECTORS[:, :10] / 10
        assert decided(judged(logits, logits.clip(0, 4), LABELS, max_error=1)) == ("FAIL", "--max-drop", 1)
        assert judged(logits, logits.clip(0, 4), LABELS, min_cosine=0.5).verdict == "FAIL"

    def test_a_speed_gate_leaves_the_default_one(self):
        a, b = (
            write_run(name, {8: sign * VECTORS}, None, throughputs={8: 9})
            for name, sign in zip("ab", (1, -1), strict=True)
        )
        assert compare_runs(a, b, Gates(max_slowdown=2)).verdict == "INCONCLUSIVE"

    @pytest.mark.parametrize("is_labelled", [True, False])
    def test_a_lost_class_fails(self, is_labelled):
        classes = (np.arange(3000) >= 8).astype(int)
        given = scores_for(classes, 2), scores_for([1] * 3000, 2), classes if is_labelled else None
        comparison = judged(*given, task="classification")
        assert decided(comparison) == ("FAIL", "--max-class-drop", 50)
        assert "class 0 has lost more than 50 points (8 lost" in comparison.deciding_gates[0].finding
        assert judged(*given, task="classification", max_class_drop=90).verdict == "PASS"

    def test_a_class_that_a_segmenter_loses_fails(self):
        maps = np.zeros((40, 32, 32), np.int64)
        maps[np.arange(40), np.arange(40) % 32, 0] = 1
        assert decided(judged(maps, maps * 0, task="segmentation")) == ("FAIL", "--max-class-drop", 50)

    @pytest.mark.parametrize("side", "ab")
    def test_calibration_samples_prove_nothing(self, side):
        a, b = (write_run(name, {8: RIGHT}, LABELS, calibrated_samples=int(name == side)) for name in "ab")
        [gate] = compare_runs(a, b, Gates(max_error=1)).gates
        assert (gate.verdict, "calibrated on 1 of these" in gate.finding) == ("INCONCLUSIVE", True)


def test_score_knows_its_model_s_calibration_samples_even_once_the_batch_files_are_gone(run):
    made = write_arrays(Path("set"), MAPS[:8, :3], LABELS[:8])
    model = onnx.load(write_classifier("m.onnx"))
    onnx.helper.set_model_props(model, {SAMPLES_KEY: " ".join(fingerprints(made)[:3])})
    onnx.save(model, "m.onnx")
    np.save("scores.npy", RIGHT[:8])
    for _ in ("with the files", "without"):
        run("score", "scores.npy", "--batches", "set", "--model", "m.onnx", "-o", "run")
        scored = read_run(Path("run")).run
        assert (scored.calibrated_samples, figure_of(scored.results[0])) == (3, None)
        Path("set/test_0.bin").unlink(missing_ok=True)


@pytest.mark.parametrize(("classes", "each"), [(2, 8), (10, 30), (100, 50)])
@pytest.mark.parametrize(("lost", "gained"), [(0.5, 0), (0.4, 0.4), (0.3, 0.1)])
def test_classes_within_the_limit_seldom_fail(classes, each, lost, gained):
    random = np.random.default_rng(0)
    trials = random.multinomial(each, [lost, gained, 1 - lost - gained], (300, classes)).tolist()
    failed = [
        any(establishes_drop(Pairs(each, *counts[:2]), 0.5, classes) for counts in trial) for trial in trials
    ]
    assert np.mean(failed) <= 0.025
    assert establishes_drop(Pairs(each, each, 0), 0.5, classes)


def test_an_emulated_precision_has_no_speed_up_and_passes_no_gate_on_speed():
    a = write_run("a", {8: RIGHT}, LABELS, throughputs={8: 10})
    b = write_run("b", {8: RIGHT}, LABELS, throughputs={8: 20}, emulated=True)
    assert (compare_runs(a, b).verdict, compare_runs(a, b).speed_ups) == ("PASS", [])
    for gates in (Gates(max_slowdown=9), Gates(max_latency_ms=9000)):
        assert "emulated" in compare_runs(a, b, gates).deciding_gates[0].finding


def test_what_was_accepted_or_left_out_stands_beside_the_verdict(run):
    caveats = [Caveat("missing-shards", "Shard 2 is missing."), Caveat(LEFT_OUT, "8 samples were dropped.")]
    for name in "ab":
        write_run(name, {8: RIGHT}, LABELS, caveats=caveats)
    said = run("compare", "a", "b", "-o", "out").stdout
    for text in (said, Path("out/report.md").read_text()):
        assert all(words in text for words in ("PASS (accepted missing-shards)", "Shard 2", "8 samples were"))


def test_json_is_all_that_is_printed_and_is_the_stored_record(run):
    judged(VECTORS, VECTORS * 2)
    result = run("compare", "a", "b", "--json", "-o", "out", ok=False)
    printed, stored = json.loads(result.stdout), json.loads(Path("out/comparison.json").read_text())
    assert (result.exit_code, printed["verdict"], printed["task"]) == (3, "INCONCLUSIVE", "tensor")
    assert "--max-error" in printed["no_verdict_reason"]
    assert printed.items() <= stored.items()


class TestValidateWithSeveralOutputs:
    @pytest.fixture
    def validate(self, run):
        class_folders(Path("photos"), {"a": 2})

        def verdict(reference, port, *flags):
            for path, outputs in {"reference.onnx": reference, "port.onnx": port}.items():
                nodes = [onnx.helper.make_node(op, ["x"], [name]) for name, op in outputs.items()]
                types = {
                    name: ("int64" if op == "NonZero" else "float32", None) for name, op in outputs.items()
                }
                write_graph(path, nodes, inputs={"x": ("float32", ["N", 3, 8, 8])}, outputs=types)
            models = "--model port.onnx --reference reference.onnx --recipe resnet50 --size 8"
            return run(
                "validate", "photos", *models.split(), "--max-error", 0, "--time-budget", 0, *flags, ok=None
            )

        return verdict

    def test_one_that_cannot_be_stored_is_not_passed_unseen(self, validate):
        outputs = {"y": "Identity", "boxes": "NonZero"}
        assert "INCONCLUSIVE: the output boxes cannot be compared" in validate(outputs, outputs).stdout
        assert validate(outputs, outputs, "--output-name", "y").exit_code == 0

    @pytest.mark.parametrize("stream", [[], ["--stream"]])
    def test_a_name_chooses_on_both_sides_or_meets_the_reference_s_only_output(self, validate, stream):
        port, flags = {"x2": "Neg", "y": "Identity"}, ["--output-name", "y", *stream]
        assert validate({"x2": "Abs", "y": "Identity"}, port, *flags).exit_code == 0
        assert validate({"logits": "Identity"}, port, *flags).exit_code == 0
        assert (
            "reference.onnx has no output 'y'" in validate({"a": "Identity", "b": "Abs"}, port, *flags).stderr
        )

    def test_so_does_a_streamed_function_s(self):
        photos, sizes = class_folders(Path("photos"), {"a": 2}), {"recipe": "resnet50", "size": 8}
        result = binfeed.validate(
            photos,
            lambda batch: {"x2": -batch, "y": batch},
            reference=lambda batch: batch,
            output_name="y",
            stream=True,
            max_error=0,
            time_budget=0,
            **sizes,
        )
        assert result.verdict == "PASS"


@pytest.mark.parametrize("command", ["bench", "validate"])
def test_a_class_map_comes_before_the_model_s_own_names(run, command):
    class_folders(Path("photos"), {"a": 1, "b": 2})
    model = onnx.load(write_classifier("m.onnx", classes=2))
    onnx.helper.set_model_props(model, {CLASSES_KEY: '["b", "a"]'})
    onnx.save(model, "m.onnx")
    Path("map.txt").write_text("a\nb\n")
    words = ["photos", "--model", "m.onnx", "--recipe", "resnet50", "--size", 8, "--time-budget", 0]
    words += ["-o", "deployed"] if command == "bench" else ["--reference", "m.onnx", "-o", "."]
    for flags, labels in (([], [1, 0, 0]), (["--class-map", "map.txt"], [0, 1, 1])):
        run(command, *words, *flags, ok=None)
        assert read_run(Path("deployed")).labels.tolist() == labels


def test_a_namesake_of_another_size_is_not_the_main_outputs_partner():
    scores, maps = scores_for(np.arange(400) % 10), np.ones((400, 3, 4, 4), np.float32)
    comparison = judged({"0": scores}, {"1": scores, "0": maps}, min_agreement=90, task="classification")
    assert (comparison.verdict, comparison.worst.changed) == ("PASS", 0)
