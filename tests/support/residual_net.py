"""A tiny residual network, and samples that it tells apart clearly."""

import numpy as np
from onnx.helper import make_node

from binfeed.runtime.models.onnx import cpu_session
from tests.support.models import write_graph

LAYERS = ["stem", "a1", "a2", "b1", "b2", "down", "head"]
SHAPE = (3, 8, 8)

_WIDTH, _CLASSES = 8, 4


def write_residual_net(path, *, outlier=1, batch=None, metadata=None):
    """`outlier` scales one of a1's channels up, and a2 scales it down again, so the function is the same."""
    rng = np.random.default_rng(0)
    nodes, weights = [], {}

    def conv(name, source, channels=_WIDTH, side=3, stride=1):
        scale = (2 / channels / side**2) ** 0.5
        weights[f"{name}.w"] = rng.normal(0, scale, (_WIDTH, channels, side, side)).astype(np.float32)
        weights[f"{name}.b"] = rng.normal(0, 0.1, _WIDTH).astype(np.float32)
        shape = {"pads": [side // 2] * 4, "strides": [stride] * 2}
        return step("Conv", name, source, f"{name}.w", f"{name}.b", **shape)

    def step(op, name, *inputs, **attributes):
        nodes.append(make_node(op, inputs, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def relu(source):
        return step("Relu", source.replace(".out", ".relu"), source)

    x = relu(conv("stem", "input", channels=3))
    x = relu(step("Add", "a", conv("a2", relu(conv("a1", x))), x))
    main = conv("b2", relu(conv("b1", x, stride=2)))
    x = relu(step("Add", "b", conv("down", x, side=1, stride=2), main))
    head = rng.normal(0, 0.1, (_CLASSES, _WIDTH, 4, 4)).astype(np.float32)
    weights["head.w"] = (head - head.mean(axis=(2, 3), keepdims=True)).reshape(_CLASSES, -1)
    weights["head.b"] = np.zeros(_CLASSES, np.float32)
    step("Gemm", "head", step("Flatten", "rows", x), "head.w", "head.b", transB=1)
    weights["a1.w"][0] *= outlier
    weights["a1.b"][0] *= outlier
    weights["a2.w"][:, 0] /= outlier
    inputs = {"input": ("float32", [batch or "batch", *SHAPE])}
    outputs = {"head.out": ("float32", [batch or "batch", _CLASSES])}
    return write_graph(path, nodes, inputs=inputs, outputs=outputs, weights=weights, metadata=metadata)


def clear_samples(path, count, seed):
    """Give noise whose best class, under the model at `path`, leads by more than INT8 can move, and those."""
    data = np.random.default_rng(seed).standard_normal((count * 4, *SHAPE), np.float32)
    [scores] = cpu_session(path).run(None, {"input": data})
    chosen = np.flatnonzero(np.diff(np.sort(scores)[:, -2:])[:, 0] > 0.2)[:count]
    return data[chosen], scores[chosen].argmax(1)
