"""The measure of collapse, on pairs of graphs whose difference is known."""

import math
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

from binfeed.runtime.collapse import worst_damage
from binfeed.runtime.models.onnx import INT8_TARGET_KEY, read_onnx_file
from tests.support.models import write_graph

DATA = np.random.default_rng(0).standard_normal((22, 6), np.float32)
FLOATS = ("float32", None)


def damage(gain, *, tail=(), outputs=None, offset=0, batch="N", data=DATA):
    """`scores` is the input plus `offset`. The port multiplies the input by `gain` first."""
    nodes = [make_node("Mul", ["x", "gain"], ["signal"]), make_node("Add", ["signal", "offset"], ["scores"])]
    files = [
        write_graph(
            Path(name),
            [*nodes, *tail],
            inputs={"x": ("float32", [batch, 6])},
            outputs=outputs or {"scores": FLOATS},
            weights={"gain": np.float32(factor), "offset": np.float32(offset), "side": np.float32(640)},
            metadata={INT8_TARGET_KEY: "cpu"},
        )
        for name, factor in (("m.onnx", 1), ("q.onnx", gain))
    ]
    return worst_damage(*map(read_onnx_file, files), [data])


@pytest.mark.parametrize("batch", ["N", 4, 32])
def test_the_figures(batch):
    found = damage(0.75, offset=3, batch=batch)
    error = np.sqrt(np.mean((DATA / 4) ** 2))
    assert found.of_spread == pytest.approx(error / np.sqrt(DATA.var(0, ddof=1).mean()), 1e-4)
    assert found.of_norm == pytest.approx(error / np.sqrt(np.mean((DATA + 3) ** 2)), 1e-4)
    assert found.samples == 22


@pytest.mark.parametrize(
    ("gain", "offset", "collapsed"), [(0.65, 0, False), (0.55, 0, True), (0.3, 100, False), (0.2, 100, True)]
)
def test_the_limits(gain, offset, collapsed):
    assert damage(gain, offset=offset).collapsed == collapsed


@pytest.mark.parametrize("data", [DATA[:1], DATA[[0, 0, 0]]])
def test_samples_without_a_spread_are_judged_by_the_norm(data):
    assert [damage(gain, data=data).collapsed for gain in (0.9, 0.1)] == [False, True]


def test_a_nan_is_a_collapse_and_a_mask_is_not():
    assert str(damage(math.nan)) == "the output scores is not finite"
    assert damage(math.nan).collapsed
    assert not damage(0.99, offset=[0, 0, 0, 0, 0, -math.inf]).collapsed


@pytest.mark.parametrize(
    ("node", "dtype"),
    [
        (make_node("Identity", ["scores"], ["y"]), "float32"),
        (make_node("Concat", ["boxes", "scores"], ["y"], axis=1), "float32"),
        (make_node("ArgMax", ["scores"], ["y"], axis=1), "int64"),
        (make_node("NonZero", ["scores"], ["y"]), "int64"),
    ],
)
def test_every_kind_of_output_counts_beside_a_sound_one(node, dtype):
    tail, outputs = [make_node("Mul", ["x", "side"], ["boxes"]), node], {"boxes": FLOATS, "y": (dtype, None)}
    assert not damage(0.95, tail=tail, outputs=outputs).collapsed
    found = damage(0, tail=tail, outputs=outputs)
    assert (found.collapsed, found.output) == (True, "y")


def test_a_choice_between_near_ties_is_no_collapse():
    tail = [make_node("ArgMax", ["scores"], ["best"], axis=1), make_node("Cast", ["best"], ["y"], to=1)]
    tied = np.abs(DATA[:, :1]).repeat(6, axis=1)
    assert not damage(np.linspace(1, 1.01, 6), tail=tail, outputs={"y": FLOATS}, data=tied).collapsed
