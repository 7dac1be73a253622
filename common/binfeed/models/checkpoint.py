"""Weights from a checkpoint file, without running any code that is in it."""

import argparse
import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.text import counted, some_names

_WEIGHTS_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")  # timm's order
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")  # left by DataParallel and torch.compile
_SAFETENSORS_HEADER_AT = 8
# What mmengine's record of a training run is made of. getattr is how it stores a buffer's min and max.
_BOOKKEEPING = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "mmengine.logging.message_hub.MessageHub",
    "mmengine.config.config.ConfigDict",
    "builtins.getattr",
    "numpy.ndarray",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
)


class _Discarded:
    """Stands in for each of mmengine's bookkeeping types, so that none of their code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(path: Path) -> OrderedDict[str, Any]:
    """Read the state dict, from among whatever else a training run saved."""
    content = _load(path)
    if isinstance(content, Mapping):
        keys = [key for key in _WEIGHTS_KEYS if isinstance(content.get(key), Mapping) and content[key]]
        if len(keys) > 1:
            note(f"{path} holds {' and '.join(keys)}. Using {keys[0]}, as timm does.")
        content = content[keys[0]] if keys else content
    if (
        not isinstance(content, Mapping)
        or not content
        or not all(isinstance(key, str) and torch.is_tensor(value) for key, value in content.items())
    ):
        raise BinfeedError(
            f"{path} holds no state dict, by itself or under {', '.join(_WEIGHTS_KEYS)}. "
            "Save one with torch.save(model.state_dict(), FILE)."
        )
    weights = OrderedDict((_WRAPPER_PREFIXES.sub("", key), value) for key, value in content.items())
    # The layers' versions, by which some of them decide whether to convert what they are given.
    if isinstance(versions := getattr(content, "_metadata", None), Mapping):
        vars(weights)["_metadata"] = {_WRAPPER_PREFIXES.sub("", str(key)): v for key, v in versions.items()}
    return weights


def misshapen_weights(module: Any, weights: Mapping[str, Any]) -> tuple[list[str], str | None]:
    """Find the keys whose shape is not the module's, and describe them."""
    shapes = {key: value.shape for key, value in module.state_dict().items()}
    keys = [key for key, value in weights.items() if shapes.get(key, value.shape) != value.shape]
    if not keys:
        return [], None
    first = f"{keys[0]} is {list(weights[keys[0]].shape)}, not {list(shapes[keys[0]])}"
    return keys, f"{first} ({counted(len(keys), 'tensor')} of another shape)"


def unmatched_weights(missing: Sequence[str], unexpected: Sequence[str]) -> str:
    faults = {"the file lacks": missing, "the model has no place for": unexpected}
    return "; ".join(f"{fault} {some_names(keys)}" for fault, keys in faults.items() if keys)


def _load(path: Path) -> object:
    with path.open("rb") as file:
        is_safetensors = file.read(_SAFETENSORS_HEADER_AT + 1)[_SAFETENSORS_HEADER_AT:] == b"{"
        file.seek(0)
        try:
            if is_safetensors:
                return safetensors.torch.load_file(path)
            with torch.serialization.safe_globals(_plain_data_types()):
                return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # damage surfaces as almost any kind of error
            refused = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
            if refused or "TorchScript" in str(error):
                raise BinfeedError(
                    f"{path} holds code ({refused[1] if refused else 'TorchScript'}), which binfeed does not "
                    "run. Save only the weights, with torch.save(model.state_dict(), FILE)."
                ) from error
            raise BinfeedError(
                f"{path} is truncated, or is not a PyTorch or safetensors checkpoint. Copy or save it again."
            ) from error


def _plain_data_types() -> list[object]:
    """List the types that training runs save beside the weights: their arguments, and NumPy scores."""
    scalar = np.float64(0).__reduce__()[0]
    dtypes = [
        type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64", "uint8", "bool")
    ]
    discarded = [(_Discarded, name) for name in _BOOKKEEPING]
    return [
        argparse.Namespace,
        np.dtype,
        *dtypes,
        scalar,
        (scalar, "numpy.core.multiarray.scalar"),
        *discarded,
    ]
