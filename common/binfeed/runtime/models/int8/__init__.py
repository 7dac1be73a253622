"""Quantising an ONNX graph to INT8, with a module for each method. This loads no library."""

from typing import Literal

Target = Literal["tensorrt", "cpu"]

METHODS = {
    "percentile": "binfeed.runtime.models.int8.percentile",
    "nncf": "binfeed.runtime.models.int8.with_nncf",
    "dynamic": "binfeed.runtime.models.int8.dynamic",
}
"""Each method's module, which has a METHOD."""

LAYER_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
KEPT_KEY = "binfeed.keep_float"
METHOD_KEY = "binfeed.int8_method"
