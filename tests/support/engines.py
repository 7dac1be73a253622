"""Tiny engines, and data to run through them."""

from contextlib import closing
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.models.kinds import find_model
from tests.support.fake_gpu.engine_format import serialize_engine
from tests.support.models import classifier_logits, write_classifier, write_graph

SAMPLE = (3, 8, 8)


def profile(least, most, best=None):
    return {"input": [(rows, *SAMPLE) for rows in (least, best or most, most)]}


def batches(*sizes, dtype="float32"):
    random = np.random.default_rng(0)
    return [random.uniform(0, 4, (size, *SAMPLE)).astype(dtype) for size in sizes]


def assert_logits(outputs, given):
    for output, batch in zip(outputs, given, strict=True):
        np.testing.assert_allclose(output, classifier_logits(batch), atol=1e-3)


def opened(gpu, model, device=None, **options):
    found = find_model(str(model))
    return open_session(found, backend="tensorrt", device=device, options=gpu.options(**options))


def fake_engine(gpu, onnx_file=None, profiles=None, **extras):
    """An engine for the double alone, with what `serialize_engine` can give it."""
    onnx_file = Path(onnx_file or write_classifier("m.onnx"))
    extras = {"version": gpu.trt.__version__} | extras
    path = onnx_file.with_suffix(".engine")
    path.write_bytes(serialize_engine(onnx_file.read_bytes(), profiles or [profile(1, 4)], **extras))
    return path


def write_three_outputs():
    """`index` is each row's largest place, `rows` the flat input, and `negated` its negative."""
    return write_graph(
        "three.onnx",
        [
            helper.make_node("Flatten", ["input"], ["rows"]),
            helper.make_node("ArgMax", ["rows"], ["long_index"], axis=1),
            helper.make_node("Cast", ["long_index"], ["index"], to=TensorProto.INT32),
            helper.make_node("Neg", ["rows"], ["negated"]),
        ],
        inputs={"input": ("float32", ["batch", *SAMPLE])},
        outputs={
            "index": ("int32", ["batch", 1]),
            "rows": ("float32", ["batch", 192]),
            "negated": ("float32", ["batch", 192]),
        },
    )


def named(session, batches):
    return [{session.input.name: batch} for batch in batches]


def outputs_of(session, batches):
    """Each batch's main output. Closing this closes the session's own generator."""
    with closing(session.run_each({session.input.name: batch} for batch in batches)) as answers:
        for outputs in answers:
            yield next(iter(outputs.values()))
