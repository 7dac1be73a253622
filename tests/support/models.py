"""Tiny hand-built ONNX models."""

import json
import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from binfeed.runtime.models.onnx import RECIPE_KEY, UNTRAINED_KEY

_FEATURES = 64


def classifier_logits(batch, classes=10):
    """What `write_classifier`'s model gives for `batch`, up to rounding."""
    rows = batch.reshape(len(batch), -1).astype(np.float32)
    picked, weights = _classifier_weights(rows.shape[1], classes)
    return rows[:, picked] @ weights


def write_classifier(
    path, *, sample_shape=(3, 8, 8), dtype="float32", batch=None, classes=10, recipe=None, untrained=False
):
    """A linear classifier on values spread over the sample. `batch=None` is a dynamic batch."""
    picked, weights = _classifier_weights(math.prod(sample_shape), classes)
    metadata = {RECIPE_KEY: json.dumps(recipe.to_json())} if recipe else {}
    if untrained:
        metadata[UNTRAINED_KEY] = "true"
    return write_graph(
        path,
        [
            helper.make_node("Cast", ["input"], ["floats"], to=TensorProto.FLOAT),
            helper.make_node("Flatten", ["floats"], ["rows"]),
            helper.make_node("Gather", ["rows", "picked"], ["features"], axis=1),
            helper.make_node("MatMul", ["features", "weights"], ["logits"]),
        ],
        inputs={"input": (dtype, [batch or "batch", *sample_shape])},
        outputs={"logits": ("float32", [batch or "batch", classes])},
        weights={"picked": picked, "weights": weights},
        metadata=metadata,
    )


def write_graph(path, nodes, *, inputs, outputs, weights=None, metadata=None):
    """`inputs` and `outputs` map names to (dtype, shape), and `weights` maps names to arrays."""

    def declared(tensors):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in tensors.items()
        ]

    initializers = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "tiny", declared(inputs), declared(outputs), initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def _classifier_weights(values, classes):
    picked = np.linspace(0, values - 1, min(values, _FEATURES)).astype(np.int64)
    return picked, np.random.default_rng(0).standard_normal((len(picked), classes), dtype=np.float32)
