"""A timm model or an OpenMMLab config to a checked ONNX file."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.models.model import Model, find_model, names_a_file
from binfeed.models.onnx import MODEL_KEY, read_onnx_file
from binfeed.openmmlab.config import is_config

if TYPE_CHECKING:
    from binfeed.models.export import ExportCheck


@dataclass(frozen=True)
class Exported:
    model: Model
    check: "ExportCheck"
    file_bytes: int


def export_model(
    name: str,
    out: Path,
    *,
    checkpoint: Path | None,
    untrained: bool,
    cfg_options: Sequence[str] = (),
    input_dtype: str = "float32",
) -> Exported:
    if names_a_file(name) and not is_config(name):
        raise UsageError(
            f"{name} is a path. Name a timm model or a config, and pass weights as --checkpoint."
        )
    if out.suffix.lower() != ".onnx":
        raise UsageError(f"The output is {out}. Give a file name that ends in .onnx.")
    if input_dtype == "uint8" and is_config(name):
        raise UsageError(
            f"--input uint8 is for timm models, and {name} is a config, whose sets are normalised float32. "
            "Leave it out."
        )
    _refuse_foreign_file(out)
    model = find_model(name, checkpoint=checkpoint, untrained=untrained, cfg_options=cfg_options)
    from binfeed.models.export import export_module  # imports torch, so after the quick refusals

    check = export_module(model.for_input(input_dtype), out)
    return Exported(model, check, out.stat().st_size)


def _refuse_foreign_file(out: Path) -> None:
    if not os.path.lexists(out):
        return
    with suppress(BinfeedError):
        if MODEL_KEY in read_onnx_file(out).metadata:
            return
    raise BinfeedError(
        f"{out} exists, and is not a model that binfeed exported. Move it, or choose another -o."
    )
