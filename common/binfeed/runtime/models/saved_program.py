"""Whole PyTorch models in a file: torch.export's `.pt2`, and TorchScript. Both are programs, and are run."""

import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from binfeed.core.errors import BinfeedError, UsageError, first_line
from binfeed.core.extras import require_extra
from binfeed.core.files import files_sha256
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import tensor_type
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.models.model import Kind, Model, ModelOptions, TensorSpec
from binfeed.runtime.models.model_file import model_file_start, unchanged
from binfeed.runtime.models.module_model import Weights, named_outputs
from binfeed.runtime.models.torch_model import TorchModel


@dataclass(frozen=True, kw_only=True)
class SavedProgram(TorchModel):
    """A saved program, loaded for `device` as nodes name their own. Only a .pt2 has a `stated` input."""

    stated: TensorSpec | None
    device: str = "cpu"

    description = "a .pt2 or TorchScript file"

    def with_recipe(self, recipe: ImageRecipe) -> Self:
        if self.stated and not self.stated.takes_samples(recipe.sample_shape):
            raise UsageError(
                f"{self.name} takes {self.stated}, and the recipe {recipe.title} makes samples of "
                f"{tensor_type('', recipe.sample_shape)}. Change it with --size, --layout or --channel-order."
            )
        return super().with_recipe(recipe)

    def build(self) -> Any:
        import torch

        from binfeed.runtime.models.torch_module import on_a_copy, tensor_hashes

        # Tracing freezes the mode. Then dropout gives other outputs each time, and a batch norm learns.
        module = on_a_copy(_load(Path(self.name))[0])
        batch, before = torch.randn(self.fixed_batch_size or 2, *self.sample_shape), tensor_hashes(module)
        with torch.no_grad():
            first, second = (named_outputs(module(batch)).values() for _ in range(2))
        repeats = all(a.allclose(b, 1e-3, 1e-5, equal_nan=True) for a, b in zip(first, second, strict=True))
        if not repeats or tensor_hashes(module) != before:
            raise BinfeedError(
                f"{self.name} was saved in training mode, so its outputs are not those of inference. "
                "Call model.eval() before exporting or tracing it."
            )
        if self.device != "cpu":
            module.model = _load(Path(self.name), self.device)[0]
        return module


def _members(path: str) -> set[str]:
    """Name the files in a PyTorch archive, without its one top folder."""
    with suppress(OSError, ValueError, zipfile.BadZipFile):
        if os.path.isfile(path):
            with zipfile.ZipFile(path) as archive:
                return {name.partition("/")[2] for name in archive.namelist()}
    return set()


def _claims(name: str) -> bool:
    return name.lower().endswith(".pt2") or bool({"constants.pkl", "archive_format"} & _members(name))


def _find(name: str, options: ModelOptions) -> Model:
    path = Path(name)
    model_file_start(path, "The model", "Save one with torch.export.save.")
    require_extra("timm", f"The model {name}")
    from binfeed.runtime.models.torch_module import require_float32

    with unchanged([path]):
        sha256, (module, stated) = files_sha256([path]), _load(path)
    require_float32(name, module)
    batch_size, *sides = stated.shape if stated else (None, None)
    return SavedProgram(
        name=name,
        sha256=sha256,
        sample_shape=() if None in sides else tuple(side or 0 for side in sides),
        fixed_batch_size=batch_size,
        weights=Weights([path], sha256),
        stated=stated,
    )


KIND = Kind(SavedProgram.description, _claims, _find)


def _load(path: Path, device: str = "cpu") -> tuple[Any, TensorSpec | None]:
    import torch
    from torch.export.passes import move_to_device_pass

    try:
        with library_logs_hidden(), path.open("rb") as file:
            if "constants.pkl" in _members(str(path)):
                return torch.jit.load(file, map_location=device).eval(), None
            program = move_to_device_pass(torch.export.load(file), device)
            module = program.module()
    except MemoryError:
        raise
    except torch.OutOfMemoryError as error:
        raise BinfeedError(
            f"Cannot put {path} on {device}: {first_line(error)}. Free it, or pass --device cpu."
        ) from error
    except Exception as error:
        raise BinfeedError(
            f"PyTorch {torch.__version__} cannot load {path}: {first_line(error)}. Copy it again, or save it "
            "with this version."
        ) from error
    names = program.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    if len(names) != 1 or getattr(inputs[0], "dtype", None) != torch.float32 or inputs[0].ndim < 2:
        raise BinfeedError(
            f"{path} does not take one batch of float32. Export it with that as its only input."
        )
    shape = tuple(side if isinstance(side, int) else None for side in inputs[0].shape)
    return module, TensorSpec("input", np.dtype("float32"), shape)
