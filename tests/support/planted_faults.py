"""Small networks, and ports of any network with a fault planted in one known layer."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.helper import make_node

from binfeed.core.quiet import library_logs_hidden
from binfeed.runtime.models.fp16 import write_fp16
from binfeed.runtime.models.onnx import cpu_session, import_onnxruntime, read_onnx_file
from tests.support.models import write_graph

FAULTS = ("activation scale", "weight scale", "altered weights", "overflow")


class _Builder:
    def __init__(self):
        self.nodes, self.weights, self.random = [], {}, np.random.default_rng(0)

    def __call__(self, op, *inputs, **attributes):
        """Add a node. An input is a tensor's name, or an array, which becomes a weight."""
        name = f"{op.lower()}{len(self.nodes)}"
        names = [each if isinstance(each, str) else f"{name}.w{n}" for n, each in enumerate(inputs)]
        self.weights |= {n: each for n, each in zip(names, inputs, strict=True) if not isinstance(each, str)}
        self.nodes.append(make_node(op, names, [f"{name}.out"], name=name, **attributes))
        return f"{name}.out"

    def drawn(self, *shape, fan_in):
        return self.random.standard_normal(shape, dtype=np.float32) / np.float32(np.sqrt(fan_in))

    def write(self, path, last, side, batch):
        return write_graph(
            Path(path),
            self.nodes,
            inputs={"x": ("float32", [batch, 3, side, side])},
            outputs={last: ("float32", [batch, 10])},
            weights=self.weights,
        )


def write_residual_net(path, batch="N"):
    """Takes [N, 3, 8, 8]."""
    add = _Builder()

    def conv(x, channels=8):
        return add("Conv", x, add.drawn(8, channels, 3, 3, fan_in=channels * 4), pads=[1] * 4)

    x = add("Relu", conv("x", 3))
    for _ in range(2):
        x = add("Relu", add("Add", x, conv(add("Relu", conv(x)))))
    pooled = add("Flatten", add("GlobalAveragePool", x))
    return add.write(path, add("Gemm", pooled, add.drawn(8, 10, fan_in=8)), 8, batch)


def write_transformer(path, blocks=2, width=16, side=8):
    """Takes [N, 3, side, side], in 16 patches."""
    add, patch = _Builder(), side // 4

    def linear(x, taken=width, given=width):
        return add("MatMul", x, add.drawn(taken, given, fan_in=taken))

    def norm(x):
        return add("LayerNormalization", x, np.ones(width, np.float32))

    x = add("Conv", "x", add.drawn(width, 3, patch, patch, fan_in=3 * patch**2), strides=[patch] * 2)
    x = add("Transpose", add("Reshape", x, np.array([0, width, 16])), perm=[0, 2, 1])
    for _ in range(blocks):
        normed = norm(x)
        scores = add("MatMul", linear(normed), add("Transpose", linear(normed), perm=[0, 2, 1]))
        attention = add("Softmax", add("Mul", scores, np.array(width**-0.5, np.float32)))
        x = add("Add", x, linear(add("MatMul", attention, linear(normed))))
        x = add("Add", x, linear(add("Relu", linear(norm(x), given=2 * width)), taken=2 * width))
    pooled = add("ReduceMean", norm(x), np.array([1]), keepdims=0)
    return add.write(path, linear(pooled, given=10), side, "N")


def write_quantised(reference, path, batches, **options):
    """Quantise with ONNX Runtime's own tool."""
    import_onnxruntime()
    from onnxruntime import quantization

    name = read_onnx_file(reference).inputs[0].name
    feeds = iter([{name: batch} for batch in batches])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
    with library_logs_hidden():
        quantization.quantize_static(reference, path, reader(), per_channel=True, **options)
    return Path(path)


def weighted_layers(path):
    graph = onnx.load(path).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [n.name for n in graph.node if n.op_type in ("Conv", "Gemm", "MatMul") and n.input[1] in weights]


def plant(fault, layer, reference, quantised, batch, random):
    """Write a port with `fault` in `layer` to the working folder, and give the reference and that port."""
    model = onnx.load(quantised if "scale" in fault else reference)
    graph, port = model.graph, Path("port.onnx")
    place, node = next((place, node) for place, node in enumerate(graph.node) if node.name == layer)
    makers = {each.output[0]: each for each in graph.node}
    weights = {tensor.name: tensor for tensor in graph.initializer}

    def changed(name, change):
        values = numpy_helper.to_array(weights[name])
        graph.initializer.append(numpy_helper.from_array(np.asarray(change(values), "f4"), f"{name}!"))
        return f"{name}!"

    if fault == "activation scale":  # a pair of its own, since a residual Add reads the same tensor
        quantise = makers[makers[node.input[0]].input[0]]
        factor = random.choice([1 / 16, 32])
        scale = [changed(quantise.input[1], lambda scale: scale * factor), *quantise.input[2:]]
        graph.node.insert(place, make_node("DequantizeLinear", ["q!", *scale], ["dq!"]))
        graph.node.insert(place, make_node("QuantizeLinear", [quantise.input[0], *scale], ["q!"]))
        node.input[0] = "dq!"
    elif fault == "weight scale":
        dequantise, factor = makers[node.input[1]], random.choice([0.5, 2])
        dequantise.input[1] = changed(dequantise.input[1], lambda scale: scale * factor)
    elif fault == "altered weights":
        node.input[1] = changed(node.input[1], lambda w: w + 0.1 * w.std() * random.standard_normal(w.shape))
    else:  # up to 200,000, and down again by two nodes that follow
        result = node.output[0]
        graph.output.append(onnx.helper.make_empty_tensor_value_info(result))
        values = cpu_session(model.SerializeToString()).run([result], {graph.input[0].name: batch})[0]
        graph.output.pop()
        factor = 200_000 / np.abs(values).max()
        node.input[1:] = [changed(name, lambda values: values * factor) for name in node.input[1:]]
        graph.initializer.append(numpy_helper.from_array(np.array(factor**0.5, "f4"), "root!"))
        node.output[0] = "large!"
        graph.node.insert(place + 1, make_node("Div", ["less!", "root!"], [result], name="down2"))
        graph.node.insert(place + 1, make_node("Div", ["large!", "root!"], ["less!"], name="down1"))
        onnx.save(model, "large.onnx")
        write_fp16(read_onnx_file(Path("large.onnx")), port)
        return read_onnx_file(Path("large.onnx")), read_onnx_file(port)
    onnx.save(model, port)
    return read_onnx_file(reference), read_onnx_file(port)
