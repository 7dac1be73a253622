"""Weights from a checkpoint file, without running any code that is in it."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from binfeed.errors import BinfeedError
from binfeed.progress import note

_WEIGHTS_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")  # timm's order
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")  # left by DataParallel and torch.compile
_SAFETENSORS_HEADER_AT = 8


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The state dict, from among whatever else a training run saved."""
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
    return {_WRAPPER_PREFIXES.sub("", key): value for key, value in content.items()}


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
    """Training runs save their arguments, and scores as NumPy scalars, beside the weights."""
    scalar = np.float64(0).__reduce__()[0]
    dtypes = [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")]
    return [argparse.Namespace, np.dtype, *dtypes, scalar, (scalar, "numpy.core.multiarray.scalar")]
