"""The runtimes that run models, a module each."""

BACKENDS = {
    "tensorrt": "binfeed.runtime.backends.tensorrt.session",
    "onnxruntime": "binfeed.runtime.backends.onnxruntime",
    "torch": "binfeed.runtime.backends.torch",
    "openvino": "binfeed.runtime.backends.openvino",
    "litert": "binfeed.runtime.backends.litert",
}
"""The module that holds each one's `BACKEND`, the best first. They are named so that --help loads none."""

PYTHON_BACKENDS = {"function": "binfeed.runtime.backends.function"}
"""The same for those whose models no command line can give, which --backend and doctor leave out."""

INPUT_KINDS = ("size", "size-wh", "scale", "mask")
"""What --input can feed. further_inputs.py makes their values."""

PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}
"""What --precision takes, and how reports name it."""
