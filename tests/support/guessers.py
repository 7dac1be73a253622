"""Thousands of tiny labelled samples, and ports of a model that reads their class off them."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.sets import write_arrays

CLASSES = 10


def write_samples(name, count, seed=0, labelled=True):
    """Samples whose largest value is at their class. They are sorted by it, as class folders are."""
    random = np.random.default_rng(seed)
    labels = np.sort(random.integers(CLASSES, size=count))
    data = (random.random((count, CLASSES)) + 2 * np.eye(CLASSES)[labels]).astype(np.float32)
    return write_arrays(Path(name), data, labels if labelled else None, batch_size=250, layout="nc")


def write_guesser(path, noise=0.0, seed=0):
    """A model that is right unless its weights have much `noise`."""
    weights = np.eye(CLASSES) + 0.01 + noise * np.random.default_rng(seed).standard_normal((CLASSES, CLASSES))
    ends = [[helper.make_tensor_value_info(name, 1, ["batch", CLASSES])] for name in ("input", "scores")]
    stored = [numpy_helper.from_array(weights.astype(np.float32), "weights")]
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["input", "weights"], ["scores"])], "g", *ends, stored
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
