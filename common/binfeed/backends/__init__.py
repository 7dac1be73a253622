"""The runtimes that run models, a module each."""

BACKENDS = {
    "tensorrt": "binfeed.backends.tensorrt.session",
    "onnxruntime": "binfeed.backends.onnxruntime",
    "torch": "binfeed.backends.torch",
    "openvino": "binfeed.backends.openvino",
}
"""The module that holds each one's `BACKEND`, the best first. They are named so that --help loads none."""

PYTHON_BACKENDS = {"function": "binfeed.backends.function"}
"""The same for those whose models no command line can give, which --backend and doctor leave out."""
