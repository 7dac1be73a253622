"""An ONNX file in float16, with the types of its inputs and outputs kept."""

from functools import partial
from importlib.metadata import version
from pathlib import Path

from binfeed.core.cache import cache_path, made_once
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.files import replacing
from binfeed.core.progress import note
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import byte_size, counted, some_names
from binfeed.models.onnx import LARGEST_FILE, OnnxFile, import_onnxruntime, read_onnx_file

CONVERTER_CODE = (Path(__file__), Path(__file__).with_name("fp16_graph.py"))

_WAY_OUT = "Leave --precision out, or convert the file with NVIDIA's Model Optimizer."


def cached_fp16(file: OnnxFile) -> OnnxFile:
    """Convert a file once. One that is in float16 already is given back."""
    if file.float_type == "float16":
        return file
    _require_convertible(file)
    parts = [file.sha256, version("onnx"), import_onnxruntime().__version__]
    path = cache_path("models", f"{file.path.stem}-fp16.onnx", parts, CONVERTER_CODE)
    return read_onnx_file(made_once(path, partial(write_fp16, file)))


def write_fp16(file: OnnxFile, path: Path) -> None:
    _require_convertible(file)
    import onnx

    from binfeed.models.fp16_graph import to_float16

    try:
        with library_logs_hidden():
            converted, too_large = to_float16(onnx.load(file.path, format="protobuf"))
        content = converted.SerializeToString()
    except Exception as error:  # the errors of onnx, protobuf and the converter share no narrower base
        raise BinfeedError(
            f"Cannot convert {file.path} to float16: {first_line(error)}. {_WAY_OUT}"
        ) from error
    if too_large:
        note(
            f"Kept {counted(len(too_large), 'node')} in float32, for constants beyond float16's range: "
            f"{some_names(too_large)}."
        )
    with replacing(path) as draft:
        draft.write_bytes(content)


def _require_convertible(file: OnnxFile) -> None:
    if file.quantised_type:
        # Casts between a Q/DQ pair and its layer would stop that layer from running in 8 bits.
        raise BinfeedError(f"{file.path} has Q/DQ nodes, which decide its precision. {_WAY_OUT}")
    if file.float_type not in (None, "float32"):
        raise BinfeedError(f"{file.path} is in {file.float_type}, and only float32 is converted. {_WAY_OUT}")
    size = sum(path.stat().st_size for path in (file.path, *file.external_data))
    if size > LARGEST_FILE:
        raise BinfeedError(
            f"{file.path} has {byte_size(size)}, and the conversion to float16 takes "
            f"{byte_size(LARGEST_FILE)}. {_WAY_OUT}"
        )
