"""torch's fold as ONNX operators that TensorRT takes: its parser rejects the usual Col2Im."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxscript import ir
from onnxscript import opset18 as op


def fold_as_conv_transpose(
    columns: Any,
    output_size: Sequence[int],
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Any:
    """[N, C x kh x kw, blocks] to [N, C, H, W]. One-hot kernels put each value in its place."""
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
