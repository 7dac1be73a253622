"""A module of the user's own: `FILE.py:NAME` or `package.module:NAME`, which is a class or a function."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

from binfeed.core.errors import BinfeedError
from binfeed.core.extras import require_extra
from binfeed.core.user_code import import_user_code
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
    imported = import_user_code(place)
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
