"""Models that a Python caller gives as objects: a torch module, or a function of a NumPy batch."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import isfunction
from typing import Any, Self

import numpy as np

from binfeed.core.errors import BinfeedError, UsageError, first_line
from binfeed.core.extras import require_extra
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.models.model import Model, Reference, TensorSpec
from binfeed.runtime.models.own_code import OwnModel, tensors_sha256

BatchFunction = Callable[[Any], Any]

_AS_A_FUNCTION = "give a function that calls it on a NumPy batch, which binfeed then runs as it is"


@dataclass(frozen=True, kw_only=True)
class FunctionModel(Model):
    """A function that takes what its recipe gives, or else the set's batches. Its weights are unknown.

    `device` is only the name that reports give to whatever it runs on.
    """

    function: BatchFunction
    device: str | None = None
    set_input: TensorSpec | None = None

    forms = frozenset({"function"})
    description = "a Python function"
    reference = Reference("function", "as it is")
    is_live = True
    drives_its_device = True

    @property
    def input(self) -> TensorSpec | None:
        if isinstance(self.recipe, ImageRecipe):
            return TensorSpec("input", np.dtype(self.recipe.dtype), (None, *self.recipe.sample_shape))
        return self.set_input

    def for_input(self, dtype: str, sample_shape: tuple[int, ...] = ()) -> Self:
        set_input = TensorSpec("input", np.dtype(dtype), (None, *sample_shape))
        return replace(self, set_input=set_input) if sample_shape else self


@dataclass(frozen=True, kw_only=True)
class LiveModule(OwnModel):
    """The caller's own module, which is only ever read: `make` copies it."""

    description = "a module that is built already"
    is_live = True


def live_model(given: Any, device: str | None = None) -> Model:
    """Make a model of a torch module, or of a function whose device reports are to call `device`."""
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    if torch and isinstance(given, torch.nn.Module):
        return _of_module(type(given).__name__, given)
    if isinstance(given, type) or not callable(given):
        what = f"the class {given.__name__}" if isinstance(given, type) else f"of type {type(given).__name__}"
        raise UsageError(
            f"The model is {what}. Give a name, a path, an instance of torch.nn.Module, or a function from "
            "a NumPy batch to its outputs."
        )
    name = getattr(given, "__name__", type(given).__name__).strip("<>")
    return FunctionModel(name=name, function=given, device=device)


def _of_module(name: str, module: Any) -> LiveModule:
    require_extra("timm", f"The module {name}")
    from torch.nn.parameter import is_lazy

    from binfeed.runtime.models.torch_module import require_float32

    if any(is_lazy(each) or each.is_meta for each in module.parameters()):
        raise BinfeedError(f"Some parameters of {name} have no values yet. Load its weights first.")
    require_float32(name, module, f", or {_AS_A_FUNCTION}")
    return LiveModule(name=name, sha256=tensors_sha256(module), make=partial(_copy_of, name, module))


def _copy_of(name: str, module: Any) -> Any:
    import torch

    try:
        with torch.no_grad():  # or TorchScript's copies would stay tied to the original's gradients
            copied = copy.deepcopy(module)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise BinfeedError(
            f"binfeed works on a copy of {name}, and copy.deepcopy fails: {first_line(error)}. "
            f"Remove that part, or {_AS_A_FUNCTION}."
        ) from error
    if attribute := _leading_back(copied, module):
        raise BinfeedError(
            f"binfeed works on a copy of {name}, whose {attribute} is a closure that would still "
            f"run the original's layers. Make that a method, or {_AS_A_FUNCTION}."
        )
    return copied


def _leading_back(copied: Any, original: Any) -> str | None:
    """Name an attribute of the copy that closes over the original's modules. Functions are never copied."""
    originals = {id(each) for each in original.modules()}
    for module in copied.modules():
        for name, value in vars(module).items():
            for each in value.values() if isinstance(value, dict) else [value]:
                function = getattr(each, "__func__", each)
                if isfunction(function) and originals & set(map(id, _closed_over(function))):
                    return str(name)
    return None


def _closed_over(function: Any) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that was never set
            yield getattr(cell.cell_contents, "__self__", cell.cell_contents)
