"""What score and bench say of accuracy near chance, and bench of batch sizes that disagree."""

from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from binfeed.batches.class_names import imagenet_wnids
from binfeed.verdict.run_folder import read_run
from binfeed.verdict.tasks.class_scorer import disagreements
from binfeed.verdict.tasks.label_diagnosis import (
    diagnose,
    diagnose_order,
    label_causes,
    shift_causes,
    string_order_causes,
)
from tests.support.models import write_graph
from tests.support.runs import figure_of
from tests.support.sets import write_arrays

TEN = np.repeat(np.arange(10), 20)
MIXED = np.random.default_rng(0).permutation(TEN)
INDICES = np.arange(10) * 97 + 3
WNIDS = imagenet_wnids()
TWELVE = np.repeat(np.arange(12), 20)
NUMBERS = [str(number) for number in range(12)]
PLAIN_PLACES = np.argsort(np.argsort(NUMBERS))


def said(predicted, labels, width, names=(), offset=0):
    columns = labels + offset
    files = [f"test_{number}.bin" for number in range(-(-len(labels) // 8))]
    causes = [
        *label_causes(labels, offset, names, width),
        *shift_causes(columns, "Mend it.", 8),
        *string_order_causes(columns, [f"{row}.jpg" for row in range(len(labels))], files, 8),
    ]
    diagnosis = diagnose(predicted, columns, width, causes)
    return diagnosis and f"{diagnosis.finding} {diagnosis.remedy}"


def three_in_four(truth, width):
    return np.where(np.arange(len(truth)) % 4, truth, (truth + 5) % width)


@pytest.mark.parametrize(
    ("truth", "labels", "width", "names", "words"),
    [
        (TEN + 1, TEN, 11, (), "--label-offset 1"),
        (TEN, TEN + 1, 20, (), "--label-offset -1"),
        (PLAIN_PLACES[TWELVE], TWELVE, 12, NUMBERS, "torchvision's order of folders (0, 1, 10, 11"),
        (TWELVE, PLAIN_PLACES[TWELVE], 12, sorted(NUMBERS), "timm's order of folders (0, 1, 2, 3"),
        (INDICES[TEN], TEN, 1000, [WNIDS[index] for index in INDICES], "no --class-map"),
        (TEN, INDICES[TEN], 1000, WNIDS, "--class-map folders"),
        (np.roll(MIXED, -1), MIXED, 10, (), "one sample, so that each output belongs with the label after"),
        (np.roll(MIXED, 8), MIXED, 10, (), "one batch, so that each output belongs with the label before"),
        (MIXED.reshape(-1, 8)[sorted(range(25), key=str)].ravel(), MIXED, 10, (), "batch files were taken"),
        (MIXED[sorted(range(200), key=str)], MIXED, 10, (), "order of their paths"),
    ],
)
def test_the_cause_is_named_with_the_accuracy_it_would_give(truth, labels, width, names, words):
    finding = said(three_in_four(truth, width), labels, width, names)
    assert finding.startswith("Top-1 would be 75.00%")
    assert words in finding


def test_a_background_class_at_the_end():
    assert "is the last output" in said(INDICES[TEN], INDICES[TEN], 1001, WNIDS, offset=1)


def test_two_classes_in_the_other_order():
    labels = np.repeat([0, 1], 50)
    assert "torchvision's" in said(1 - labels, labels, 2, ["cat", "Dog"])


def test_a_shift_that_costs_two_points_on_a_sorted_set_is_named():
    labels = np.repeat(np.arange(100), 50)
    assert said(np.roll(labels, -1), labels, 100).startswith("Top-1 would be 100.00%, and not 98.00%")
    assert said(labels, labels, 100) is None


@pytest.mark.parametrize(
    ("classes", "each", "width"), [(2, 30, 2), (10, 20, 10), (200, 6, 200), (10, 20, 1000)]
)
def test_any_order_of_classes_is_found(classes, each, width):
    random = np.random.default_rng(1)
    labels, places = np.repeat(np.arange(classes), each), np.array([1, 0])
    if width > 2:
        places = random.permutation(width)[:classes]
    predicted = np.where(random.random(len(labels)) < 0.95, places[labels], random.integers(width))
    found = diagnose_order(predicted, labels, width, {0: "cat"})
    assert f"another order (cat is {places[0]}, " in found.premise
    assert f"would be {np.mean(predicted == places[labels]):.2%}" in found.finding


def test_two_of_many_classes_that_have_changed_places_are_found():
    labels = np.repeat(np.arange(100), 50)
    predicted = np.select([labels == 7, labels == 70], [70, 7], labels)
    assert "(class 7 is 70, class 70 is 7)" in diagnose_order(predicted, labels, 100, {}).premise


@pytest.mark.parametrize("each", [1, 5, 50])
def test_a_trained_model_s_own_mistakes_are_no_other_order(each):
    """Each class has a look-alike, which takes up to 70% of its samples."""
    random = np.random.default_rng(each)
    for classes in (2, 10, 1000):
        for _ in range(5):
            labels = np.repeat(np.arange(classes), each)
            confused = random.random(len(labels)) < 0.7 * random.beta(1, 3, classes)[labels]
            assert diagnose_order(np.where(confused, labels ^ 1, labels), labels, classes, {}) is None


def test_luck_never_names_a_cause():
    """Untrained models guess, favour one class, or treat each class's samples alike."""
    random = np.random.default_rng(0)
    for _ in range(300):
        width, count = random.choice([2, 3, 10, 100]), random.choice([1, 3, 8, 30, 1000])
        labels = np.sort(random.choice(width, count, p=random.dirichlet(np.ones(width))))
        guesses = random.integers(width, size=count)
        alike = np.where(random.random(count) < 0.5, random.integers(width, size=width)[labels], guesses)
        names = [f"{'aB'[number % 2]}{number}" for number in range(width)]
        for predicted in (guesses, np.full(count, guesses[0]), alike):
            assert said(predicted, labels, width, names) is None
        for predicted in (guesses, np.full(count, guesses[0])):
            assert diagnose_order(predicted, labels, width, {}) is None


def bench(run, labels, node, data, *flags):
    write_arrays(Path("set"), data, labels)
    tensor = ("float32", ["N", data.shape[1]])
    write_graph(Path("net.onnx"), [node], inputs={"x": tensor}, outputs={"y": tensor})
    run("bench", "set", "--model", "net.onnx", "-o", "run", "--time-budget", 0, "--batch-size", "1,8", *flags)
    return read_run(Path("run")).run


def test_bench_names_the_cause_once_and_withholds_the_figures_unless_told_not_to(run):
    given = TEN, helper.make_node("Identity", ["x"], ["y"]), np.eye(11, dtype="f4")[TEN + 1]
    benched = bench(run, *given)
    (doubt,) = benched.doubts
    assert doubt.startswith("Top-1 would be 100.00%, and not 0.00%, if every label is 1 too low")
    assert [row.figures for row in benched.results] == [{}, {}]

    accepted = bench(run, *given, "--accept", "doubtful-labels")
    assert [figure_of(row) for row in accepted.results] == [0, 0]
    assert ([each.name for each in accepted.caveats], accepted.doubts) == (["doubtful-labels"], [])
    assert "--accept doubtful-labels" in accepted.command


def test_chance_without_a_cause_is_said_to_be_so(run):
    benched = bench(run, TEN, helper.make_node("Identity", ["x"], ["y"]), np.eye(10, dtype="f4")[[5] * 200])
    assert "near chance (10.00%)" in " ".join(benched.notes)


def test_bench_says_when_batch_sizes_disagree(run):
    data = np.eye(4, dtype="f4")[[0, 1, 2, 3, 0, 0, 0, 0]]
    softmax = helper.make_node("Softmax", ["x"], ["y"], axis=0)
    notes = " ".join(bench(run, None, softmax, data, "--task", "classification").notes)
    assert "batch size 8 differ from those at 1 for 3 of 8 samples (1, 2, 3)" in notes
    assert "more than rounding: look" in notes


def test_a_near_tie_is_told_from_a_fault():
    first = np.array([[5, 5.001, -3], [1, 0, 0]], np.float32)
    (said,) = disagreements({1: first, 4: first, 8: first + np.float32([0.002, 0, 0])}, ["a", "b"])
    assert "batch size 8" in said
    assert "nearly tied" in said
