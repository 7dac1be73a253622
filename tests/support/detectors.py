"""A tiny detector in every form, and a way to run one over a set.

A sample is 48 rows of four corners. A row is a box if its first value is above 0. Its second is its score.
"""

from contextlib import ExitStack, contextmanager

import numpy as np
from onnx import helper

from binfeed.core.progress import Remarks
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.session_runner import RunOptions, SessionRunner
from tests.support.engines import SAMPLE
from tests.support.models import write_graph


def pictures(*counts):
    """A sample with so many boxes, for each count. float16 holds every value."""
    rows = np.random.default_rng(0).integers(1, 99, (len(counts), 48, 4)).astype(np.float32)
    for sample, count in zip(rows, counts, strict=True):
        sample[count:] = 0
    return rows.reshape(-1, *SAMPLE)


def boxes_in(sample):
    rows = sample.reshape(-1, 4)
    return rows[rows[:, 0] > 0]


def write_detector(path="detector.onnx", *, batch_axis):
    """With a batch axis it gives as many rows as its fullest sample has, and a `peak` for each sample."""
    node, lead, axis = helper.make_node, ["batch"] if batch_axis else [], int(batch_axis)
    nodes = [
        node("Reshape", ["input", "shape"], ["rows"]),
        node("Gather", ["rows", "zero"], ["lefts"], axis=-1),
        node("ReduceMax", ["lefts", "first"], ["any"], keepdims=0)
        if batch_axis
        else node("Abs", ["lefts"], ["any"]),
        node("Greater", ["any", "none"], ["kept"]),
        node("NonZero", ["kept"], ["places"]),
        node("Squeeze", ["places", "first"], ["chosen"]),
        node("Gather", ["rows", "chosen"], ["picked"], axis=axis),
        node("Relu", ["picked"], ["boxes"]),
        node("Gather", ["boxes", "one"], ["scores"], axis=-1),
    ]
    outputs = {"boxes": ("float32", [*lead, "found", 4]), "scores": ("float32", [*lead, "found"])}
    numbers = {"shape": [-1, 48, 4] if batch_axis else [-1, 4], "zero": 0, "one": 1, "first": [0]}
    if batch_axis:
        nodes.append(node("ReduceMax", ["lefts", "second"], ["peak"], keepdims=0))
        outputs["peak"], numbers["second"] = ("float32", ["batch"]), [1]
    weights = {name: np.array(value, np.int64) for name, value in numbers.items()} | {"none": np.float32([0])}
    inputs = {"input": ("float32", ["batch", *SAMPLE])}
    return write_graph(path, nodes, inputs=inputs, outputs=outputs, weights=weights)


def runner_of(model, batch_set, backend, batch_size, device=None, **choices):
    options = RunOptions(
        backend=backend,
        device=device or (None if backend in ("tensorrt", "function") else "cpu"),
        backend_options=BackendOptions(**choices),
        batch_sizes=(batch_size,),
        time_budget_s=0,
    )
    return SessionRunner(model, batch_set.path, options, Remarks())


@contextmanager
def running(runner, batch_set):
    """Open a runner, and give its examples and each batch's outputs."""
    with ExitStack() as stack:
        runner.open(batch_set, stack)
        examples = runner.examples(batch_set)
        yield (
            examples,
            list(runner.outputs((batch.data for batch in batch_set.read()), runner.batch_sizes[0], 0)),
        )
