"""Exports a torch module to one checked ONNX file."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnxscript import ir
from onnxscript import opset18 as op

from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.files import replacing
from binfeed.core.progress import note
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import byte_size, some_names, tensor_type
from binfeed.runtime.library_calls import failing_as
from binfeed.runtime.models import onnx as onnx_file
from binfeed.runtime.models.model import TensorSpec
from binfeed.runtime.models.module_model import ModuleModel, named_outputs
from binfeed.runtime.models.onnx import (
    LARGEST_FILE,
    SCOPES_KEY,
    cpu_session,
    import_onnxruntime,
    read_onnx_file,
)
from binfeed.runtime.models.torch_module import Adapted, OnPixels, build_module, module_keywords

OPSET = 18
CHECKED_BATCH_SIZES = (1, 3)  # neither is the traced one
TOLERANCE = 1e-3  # of the largest output

_TRACED_BATCH_SIZE = 2  # a batch of 1 would be frozen into the graph
_LARGE_SAMPLE_VALUES = 8_000_000  # three such videos can need more memory than a laptop has
_NOISE_GREY_LEVELS = 58  # about the deviation of photos
_USE_TORCH = "To bench it all the same, pass --backend torch."


@dataclass(frozen=True)
class ExportCheck:
    """An export's check. `difference` is the largest from torch, as a share of its output's peak.

    It is None where the outputs hardly depend on the input, so that the check proves nothing.
    """

    input: TensorSpec
    outputs: tuple[TensorSpec, ...]
    difference: float | None
    batch_sizes: tuple[int, ...]


def export_module(model: ModuleModel, path: Path) -> ExportCheck:
    """Export a model to `path`, which appears only once the file has passed its check."""
    name, input_spec = model.short_name, model.input
    metadata = {
        onnx_file.MODEL_KEY: model.origin_name,
        onnx_file.RECIPE_KEY: json.dumps(model.recipe.to_json() if model.recipe else {}),
        onnx_file.UNTRAINED_KEY: json.dumps(model.untrained),
        onnx_file.WEIGHTS_KEY: model.sha256,
    }
    if model.task:
        metadata[onnx_file.TASK_KEY] = model.task
    if model.decoder:
        metadata[onnx_file.DECODER_KEY] = model.decoder
    if model.class_names:
        metadata[onnx_file.CLASSES_KEY] = json.dumps(model.class_names)
    with replacing(path) as draft:
        draft.touch()  # a folder that can't be written to fails now, not after the export
        module = build_module(model)
        if further := module_keywords(module).required:
            raise BinfeedError(
                f"{name} takes {some_names(further)} beside the batch, and binfeed exports one input. "
                f"Export it yourself, or bench it with --backend torch --input {further[0]}=KIND."
            )
        note(f"Exporting {name} to ONNX.")
        draft.write_bytes(trace(name, module, model.sample_shape, metadata, input_spec.shape[0]))
        return check_export(name, module, draft, model.sample_shape, input_spec.shape[0])


def trace(
    name: str,
    module: Any,
    sample_shape: tuple[int, ...],
    metadata: Mapping[str, str],
    fixed_batch_size: int | None = None,
) -> bytes:
    """Turn the module into a serialised ONNX model, with a dynamic batch unless the module's is fixed."""
    weight_bytes = sum(tensor.nbytes for tensor in module.state_dict().values())
    if weight_bytes > LARGEST_FILE:
        raise BinfeedError(
            f"{name} has {byte_size(weight_bytes)} of weights, and one ONNX file holds "
            f"{byte_size(LARGEST_FILE)}. {_USE_TORCH}"
        )
    pixels = isinstance(module, OnPixels)
    shape = (fixed_batch_size or _TRACED_BATCH_SIZE, *sample_shape)
    example = torch.zeros(shape, dtype=torch.uint8 if pixels else torch.float32)
    names = list(_torch_outputs(name, module, example[: fixed_batch_size or 1].numpy()))
    if names != ["logits"]:
        module = Adapted(module, lambda model, batch: tuple(named_outputs(model(batch)).values()))
    is_script = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    import_onnxruntime()  # before the exporter can, with telemetry on
    try:
        with library_logs_hidden(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            model = (_from_script if is_script else _from_module)(
                module, example, names, not fixed_batch_size
            )
    except RuntimeError as error:
        cause = first_line(error.__cause__ or error)
        raise BinfeedError(f"PyTorch cannot export {name} to ONNX: {cause}. {_USE_TORCH}") from error
    if pixels:
        _read_input_only_by_cast(model.graph)
    for node in model.graph.all_nodes():
        for key in node.metadata_props.keys() - {SCOPES_KEY}:
            del node.metadata_props[key]  # stack traces, with the paths of this installation
    model.metadata_props.update(metadata)
    return bytes(ir.serde.serialize_model(model).SerializeToString())


def _from_module(module: Any, example: Any, output_names: list[str], is_dynamic: bool) -> Any:
    return torch.onnx.export(
        module,
        (example,),
        dynamo=True,
        opset_version=OPSET,
        input_names=["input"],
        output_names=output_names,
        dynamic_shapes=({0: "batch"},) if is_dynamic else None,
        custom_translation_table={torch.ops.aten.col2im.default: fold_as_conv_transpose},
        verbose=False,
    ).model


def _from_script(module: Any, example: Any, output_names: list[str], is_dynamic: bool) -> Any:
    """Use PyTorch's older exporter, which alone takes TorchScript."""
    file = io.BytesIO()
    torch.onnx.export(
        torch.jit.trace(module, example, check_trace=False),
        (example,),
        file,
        dynamo=False,
        opset_version=OPSET,
        input_names=["input"],
        output_names=output_names,
        dynamic_axes={name: {0: "batch"} for name in ("input", *output_names) if is_dynamic},
    )
    return ir.serde.deserialize_model(onnx.load_from_string(file.getvalue()))


def _read_input_only_by_cast(graph: Any) -> None:
    """Let only the cast read a uint8 input, as TensorRT demands. The exporter reads its size too."""
    uses = list(graph.inputs[0].uses())
    cast = next(node for node, _ in uses if node.op_type == "Cast")
    for node, index in uses:
        if node is not cast:
            node.replace_input_with(index, cast.outputs[0])
    graph.sort()


def _noise(random: np.random.Generator, shape: tuple[int, ...], *, pixels: bool) -> NDArray[Any]:
    batch = random.standard_normal(shape, dtype=np.float32)
    # Pooling makes plain noise look alike, so each sample gets colours of its own.
    batch += random.standard_normal(shape[:2] + (1,) * (batch.ndim - 2))
    return (128 + batch * _NOISE_GREY_LEVELS).clip(0, 255).astype(np.uint8) if pixels else batch


def _torch_outputs(name: str, module: Any, batch: NDArray[Any]) -> dict[str, NDArray[Any]]:
    fault = f"{name} fails in PyTorch itself, on {tensor_type(batch.dtype, batch.shape)}"
    with failing_as(fault, "Check that it takes this shape."), torch.no_grad(), library_logs_hidden():
        outputs = named_outputs(module(torch.from_numpy(batch)))
        arrays = {key: value.detach().numpy() for key, value in outputs.items()}
    if not arrays:
        raise BinfeedError(f"{name} returns no tensor. Have it return one, or a tuple or dict of them.")
    return arrays


def check_export(
    name: str, module: Any, path: Path, sample_shape: tuple[int, ...], fixed_batch_size: int | None = None
) -> ExportCheck:
    """Reopen the file in ONNX Runtime, and hold each output against the module's on seeded noise."""
    random = np.random.default_rng(0)
    batch_sizes = CHECKED_BATCH_SIZES if math.prod(sample_shape) < _LARGE_SAMPLE_VALUES else (1, 1)
    batch_sizes = (fixed_batch_size, fixed_batch_size) if fixed_batch_size else batch_sizes
    [input_spec] = read_onnx_file(path).inputs
    with failing_as(f"ONNX Runtime cannot load the export of {name}", _USE_TORCH):
        session = cpu_session(path)
    if input_spec.shape[0] != fixed_batch_size:
        raise BinfeedError(f"The export of {name} is fixed to {input_spec}. {_USE_TORCH}")
    worst, answers = 0.0, []
    for batch_size in batch_sizes:
        batch = _noise(random, (batch_size, *sample_shape), pixels=isinstance(module, OnPixels))
        expected = _torch_outputs(name, module, batch)
        if not all(np.isfinite(output).all() for output in expected.values()):
            raise BinfeedError(f"{name} gives NaN or infinity in PyTorch itself. Check its weights.")
        with failing_as(f"The export of {name} fails at batch size {batch_size}", _USE_TORCH):
            actual = dict(zip(expected, session.run(None, {input_spec.name: batch}), strict=True))
        for key, output in expected.items():
            if not (difference := _difference(actual[key], output)) <= TOLERANCE:
                which = f"the largest value of {key}" if len(expected) > 1 else "the largest output"
                raise BinfeedError(
                    f"The export of {name} differs from PyTorch at batch size {batch_size}, by "
                    f"{difference:.2g} of {which} (the limit is {TOLERANCE:g}), "
                    f"so it was not kept. {_USE_TORCH}"
                )
            worst = max(worst, difference)
        answers.append([np.atleast_1d(output)[-1:] for output in expected.values()])
    is_constant = all(_difference(*pair) <= TOLERANCE for pair in zip(*answers, strict=True))
    outputs = [
        TensorSpec(key, each.dtype, (fixed_batch_size, *each.shape[1:])) for key, each in expected.items()
    ]
    return ExportCheck(
        input_spec, tuple(outputs), None if is_constant else worst, tuple(sorted(set(batch_sizes)))
    )


def _difference(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Give the largest difference, as a share of the largest expected value."""
    if actual.shape != expected.shape:
        return math.inf
    values = expected.astype(np.float64)
    return float(np.abs(actual - values).max(initial=0) / (np.abs(values).max(initial=0) or 1))


def fold_as_conv_transpose(
    columns: Any,
    output_size: Sequence[int],
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Any:
    """Write torch's fold in operators that TensorRT takes, since its parser rejects the usual Col2Im.

    [N, C x kh x kw, blocks] to [N, C, H, W]. One-hot kernels put each value in its place.
    """
    taps = kernel_size[0] * kernel_size[1]
    channels = columns.shape[1] // taps
    slack = [
        size + 2 * pad - gap * (kernel - 1) - 1
        for size, pad, gap, kernel in zip(output_size, padding, dilation, kernel_size, strict=True)
    ]
    blocks = [room // step + 1 for room, step in zip(slack, stride, strict=True)]
    one_hot = np.eye(taps, dtype=columns.dtype.numpy()).reshape(taps, 1, *kernel_size)
    return op.ConvTranspose(
        op.Reshape(columns, op.Constant(value_ints=[-1, channels * taps, *blocks])),
        op.Constant(value=ir.tensor(np.tile(one_hot, (channels, 1, 1, 1)))),
        group=channels,
        kernel_shape=list(kernel_size),
        dilations=list(dilation),
        pads=[*padding, *padding],
        strides=list(stride),
        output_padding=[room % step for room, step in zip(slack, stride, strict=True)],
    )
