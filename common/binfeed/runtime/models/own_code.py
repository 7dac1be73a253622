"""A module of the user's own: `FILE.py:NAME` or `package.module:NAME`, which is a class or a function."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from binfeed.core.errors import BinfeedError, require_file
from binfeed.core.extras import require_extra
from binfeed.core.quiet import library_logs_hidden
from binfeed.recipes.openmmlab.config import library_fault
from binfeed.runtime.models.model import Kind, Model, ModelOptions
from binfeed.runtime.models.onnx import OnnxFile, read_onnx_file
from binfeed.runtime.models.torch_model import MODULE_OPTIONS, TorchModel, weights_fields

_NAME_A_MAKER = "Name a class of torch.nn.Module, or a function that returns a module."
_NAME = re.compile(r"(?!(?:timm|hf_hub):)(.+\.py|[^\W\d][\w.]*):([^\W\d][\w.]*)")


@dataclass(frozen=True, kw_only=True)
class OwnModel(TorchModel):
    """A model whose `make` gives a new module each time, since a backend may cast or move it."""

    make: Callable[[], Any]

    description = "a module of your own"

    def build(self) -> Any:
        from binfeed.runtime.models.checkpoint import load_weights, read_weights
        from binfeed.runtime.models.torch_module import on_a_copy

        module = self.make()
        if checkpoint := self.options.checkpoint:
            load_weights(module, read_weights(self.options, module), self.name, checkpoint)
        elif not self.untrained and tensors_sha256(module) != self.sha256:
            raise BinfeedError(
                f"The weights of {self.name} changed while binfeed was using it. Run the command again, "
                "once nothing writes to the files that it reads."
            )
        return on_a_copy(module.eval())

    def onnx_file(self) -> OnnxFile:
        return self._fresh_export

    @cached_property
    def _fresh_export(self) -> OnnxFile:
        """This command's own export, since the graph may depend on any file or variable."""
        path = self._export_path()
        self._export(path)
        return read_onnx_file(path)


def tensors_sha256(module: Any) -> str:
    from binfeed.runtime.models.torch_module import tensor_hashes

    return hashlib.sha256(json.dumps(tensor_hashes(module)).encode()).hexdigest()


def _find(name: str, options: ModelOptions) -> Model:
    require_extra("timm", f"The model {name}")
    import torch

    from binfeed.runtime.models.torch_module import require_float32, require_no_random_weights, seeded

    place, _, attribute = name.rpartition(":")
    imported = _import(place)
    try:
        maker: Any = reduce(getattr, attribute.split("."), imported)
    except AttributeError as error:
        raise BinfeedError(f"{place} has no {attribute}. Name a class or a function that it has.") from error
    if isinstance(maker, torch.nn.Module) or not callable(maker):
        raise BinfeedError(f"{name} is an instance of {type(maker).__name__}. {_NAME_A_MAKER}")
    make = partial(maker, **options.arguments)
    if not isinstance(module := seeded(name, make), torch.nn.Module):
        raise BinfeedError(f"{name} gives a {type(module).__name__}. {_NAME_A_MAKER}")
    require_float32(name, module)
    if options.checkpoint or options.untrained:
        return OwnModel(name=name, make=make, **weights_fields(name, options))
    require_no_random_weights(name, module, make)
    return OwnModel(name=name, make=make, sha256=tensors_sha256(module), options=options)


KIND = Kind(
    OwnModel.description,
    lambda name: bool(_NAME.fullmatch(name)) and not os.path.isfile(name),
    _find,
    MODULE_OPTIONS,
)


def _import(place: str) -> ModuleType:
    """Import a file, which may import its neighbours, or a module, which may lie in the current folder."""
    path = Path(place).absolute() if place.endswith(".py") else None
    if path:
        require_file(Path(place), "The file", "Give its path before the colon.")
    for folder in (os.getcwd(), *([str(path.parent)] if path else [])):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    try:
        with library_logs_hidden():
            if path is None:
                return import_module(place)
            # Under a name of its own, so that a model.py or a timm.py hides no other module.
            module = ModuleType(f"_binfeed_{path.stem}")
            sys.modules[module.__name__], module.__file__ = module, str(path)
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
            return module
    except (Exception, SystemExit) as error:
        way_out = "Modules are looked for in the current folder, beside the file and on PYTHONPATH."
        if isinstance(error, ModuleNotFoundError) and error.name == place:
            way_out += " Published models go by timm:, torchvision:, hf: and hf-hub:."
        elif not isinstance(error, ImportError):
            way_out = 'Correct it, and put any script of its own under if __name__ == "__main__".'
        raise BinfeedError(f"Cannot import {place}: {library_fault(error)}. {way_out}") from error
