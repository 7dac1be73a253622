"""An ONNX file in float16, with the types of its inputs and outputs kept."""

import hashlib
import json
import re
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from binfeed.backends.onnxruntime import import_onnxruntime
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.files import cache_folder, replacing
from binfeed.core.progress import note
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import byte_size, counted, some_names
from binfeed.models.model import Model
from binfeed.models.onnx import OnnxFile, read_onnx_file

_REVISION = "1"  # raise it when half_graph.py writes something else for the same libraries
_LARGEST_MODEL = 2_100_000_000  # a protobuf ends at 2 GiB
_WAY_OUT = "Leave --precision out, or convert the file with NVIDIA's Model Optimizer."


def cached_fp16(model: Model, onnx_file: Path) -> Path:
    """Converts once. A file that is in float16 already is given back."""
    file = read_onnx_file(onnx_file)
    if file.float_type == "float16":
        return onnx_file
    _require_convertible(file)
    parts = [source_sha256(model, file), _REVISION, version("onnx"), import_onnxruntime().__version__]
    path = cache_folder("models") / f"{cache_name(onnx_file, parts)}-fp16.onnx"
    with suppress(BinfeedError):  # missing or damaged
        return read_onnx_file(path).path
    write_fp16(file, path)
    return path


def source_sha256(model: Model, file: OnnxFile) -> str:
    """A timm model's own hash covers its weights, and not how they were exported."""
    return model.sha256 if model.onnx_file == file.path else file.sha256()


def cache_name(source: Path, parts: object) -> str:
    """A file name that people can place, and that changes with `parts`."""
    stem = re.sub(r"[^\w.-]", "_", source.stem, flags=re.ASCII)[:80]
    return f"{stem}-{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]}"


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
    if size > _LARGEST_MODEL:
        raise BinfeedError(
            f"{file.path} has {byte_size(size)}, and the conversion to float16 takes "
            f"{byte_size(_LARGEST_MODEL)}. {_WAY_OUT}"
        )
    if find_spec("onnx") is None:
        raise BinfeedError("Converting a model to float16 needs the onnx package. Run: pip install onnx")
