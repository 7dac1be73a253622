"""Which of a model's inputs takes the batch, and which take what --input names."""

from collections.abc import Collection, Sequence

import numpy as np

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.text import counted, shell_word, some_names
from binfeed.runtime.backends import INPUT_KINDS
from binfeed.runtime.backends.further_inputs import FurtherInput
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.models.model import TensorSpec
from binfeed.runtime.models.module_model import Keywords


def split_inputs(
    model: object, inputs: Sequence[TensorSpec], options: BackendOptions
) -> tuple[TensorSpec, list[FurtherInput]]:
    """Give a file's input for the batch, which is the unnamed one with the most axes, and its others."""
    names = [each.name for each in inputs]
    kinds = _kinds(model, names, options)
    unnamed = [each for each in inputs if each.name not in kinds]
    if not unnamed:
        raise BinfeedError(f"{model} has no input left for the batch. Give --input only for its others.")
    main = max(unnamed, key=lambda each: len(each.shape))
    if others := [each.name for each in unnamed if each is not main]:
        raise _unnamed(f"{model} has {counted(len(names), 'input')} ({some_names(names)})", others)
    batch_size = main.shape[0] if main.shape else None
    return main, [FurtherInput(each, kinds[each.name], batch_size) for each in inputs if each is not main]


def keyword_inputs(model: object, keywords: Keywords, options: BackendOptions) -> list[FurtherInput]:
    """Give the further inputs of a module or function, which states no types or shapes."""
    kinds = _kinds(model, keywords.names, options)
    if others := [name for name in keywords.required if name not in kinds]:
        raise _unnamed(f"{model} takes {some_names(others)} beside the batch", others)
    inputs = []
    for name, kind in kinds.items():
        dtype = np.dtype("float32" if kind == "scale" else "int64")
        inputs.append(FurtherInput(TensorSpec(name, dtype, (None,) * (3 if kind == "mask" else 2)), kind))
    return inputs


def _kinds(model: object, names: Collection[str], options: BackendOptions) -> dict[str, str]:
    kinds = options.input_kinds
    if (lacking := [name for name in kinds if name not in names]) and not options.optional_inputs:
        way_out = f"Name one of its own: {some_names(list(names))}" if names else "Leave --input out"
        raise UsageError(f"{model} has no input {lacking[0]!r}. {way_out}.")
    return {name: kind for name, kind in kinds.items() if name in names}


def _unnamed(finding: str, names: Sequence[str]) -> BinfeedError:
    flags = " ".join(f"--input {shell_word(f'{name}=KIND')}" for name in names)
    return BinfeedError(
        f"{finding}, and a batch set feeds one input. If the rest follow from the picture, pass {flags}, "
        f"where KIND is one of {', '.join(INPUT_KINDS)}."
    )
