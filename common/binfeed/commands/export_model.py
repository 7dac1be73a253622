"""export-model: a PyTorch model to a checked ONNX file."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from binfeed.core.decoding import DETECTION, built_in_decoder
from binfeed.core.errors import UsageError
from binfeed.core.files import replacing
from binfeed.core.ownership import require_replaceable
from binfeed.runtime.backends.session import DEFAULT_OPTIONS, BackendOptions
from binfeed.runtime.models.kinds import find_model, is_converted, kind_of
from binfeed.runtime.models.model import FILE_SUFFIXES, NAME_A_RECIPE, Model, ModelOptions
from binfeed.runtime.models.model_file import LOAD_A_PICKLE
from binfeed.runtime.models.onnx import INT8_TARGET_KEY, MODEL_KEY, read_onnx_file
from binfeed.runtime.models.torch_model import TorchModel

if TYPE_CHECKING:
    from binfeed.runtime.models.export import ExportCheck


@dataclass(frozen=True)
class Exported:
    model: Model
    check: "ExportCheck"
    file_bytes: int


def export_model(
    name: str,
    out: Path,
    options: ModelOptions,
    *,
    task: str | None = None,
    decoder: str | None = None,
    input_dtype: str = "float32",
    running: BackendOptions = DEFAULT_OPTIONS,
) -> Exported:
    """Export a PyTorch model to an ONNX file, which appears only once it agrees with PyTorch.

    Args:
        name: The model's name, config or file.
        out: The .onnx file to write.
        options: Its weights, and changes to its recipe.
        task: What its outputs mean, to be stored in place of what it says itself.
        decoder: The same for how a detector's outputs become boxes.
        input_dtype: `uint8` puts the normalisation into the graph.
        running: Of these, the precision and the nodes to keep in float apply.
    """
    if is_converted(name):
        if not os.path.exists(name) and not name.lower().endswith(FILE_SUFFIXES):
            find_model(name)  # says which prefix the name lacks
        raise UsageError(
            f"{name} is a path. Name a PyTorch model or a config, and pass weights as --checkpoint. "
            f"{LOAD_A_PICKLE}."
        )
    if out.suffix.lower() != ".onnx":
        raise UsageError(f"The output is {out}. Give a file name that ends in .onnx.")
    if decoder is not None and not built_in_decoder(decoder):
        raise UsageError(f"A file can name only a built-in decoder. Give {decoder} to bench or validate.")
    if decoder and task not in (None, DETECTION):
        raise UsageError(f"--decoder is for the task {DETECTION}. Leave --task out.")
    if input_dtype == "uint8" and "cfg_options" in (kind := kind_of(name)).options:
        raise UsageError(
            f"--input {input_dtype} is for models with a recipe, and {name} is {kind.description}, "
            "whose sets are normalised float32. Leave it out."
        )
    require_replaceable(
        [out],
        lambda path: {MODEL_KEY, INT8_TARGET_KEY} & read_onnx_file(path).metadata.keys() == {MODEL_KEY},
        what="a model that binfeed exported",
        way_out="Move it, or choose another -o.",
    )
    model = find_model(name, options).for_input(input_dtype)
    assert isinstance(model, TorchModel)
    if not model.has_onnx:
        raise UsageError(
            f"{model.name} is {model.description}, which binfeed does not export. Run it with --backend "
            "torch, or give it as the --reference of your own export."
        )
    task = DETECTION if decoder else task or model.task
    model = replace(model, task=task, decoder=(decoder or model.decoder) if task == DETECTION else None)
    if input_dtype == "uint8" and model.recipe is None:
        raise UsageError(f"--input uint8 needs a normalisation, and {name} has no recipe. {NAME_A_RECIPE}.")
    from binfeed.runtime.models.export import export_module  # imports torch, so after the quick refusals
    from binfeed.runtime.models.fp16 import write_fp16

    if running.precision != "fp16":
        return Exported(model, export_module(model, out), out.stat().st_size)
    with replacing(out) as draft:
        check = export_module(model, draft)
        write_fp16(read_onnx_file(draft), draft, running.keep_float)
    return Exported(model, check, out.stat().st_size)
