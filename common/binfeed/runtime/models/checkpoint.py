"""Weights from a checkpoint file, without running any code that is in it."""

import argparse
import os
import pickle
import re
import tarfile
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.text import counted, some_names
from binfeed.runtime.models.model import ModelOptions

StateDict = OrderedDict[str, Any]

_WEIGHTS_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")  # timm's order
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")  # of DataParallel and torch.compile
_SAFETENSORS_HEADER_AT = 8
_SAVE_WEIGHTS = "torch.save(model.state_dict(), FILE)"
# What training runs save beside the weights. getattr is how mmengine stores a buffer's min and max.
_BOOKKEEPING = (
    *(
        f"builtins.{name}"
        for name in ("getattr", "dict", "float", "frozenset", "int", "list", "range", "slice")
    ),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    *(
        f"pathlib{module}.{kind}Path"
        for module in ("", "._local")
        for kind in ("Posix", "Windows", "PurePosix")
    ),
    "mmengine.logging.history_buffer.HistoryBuffer",
    "mmengine.logging.message_hub.MessageHub",
    "numpy.ndarray",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.listconfig.ListConfig",
    "omegaconf.nodes.AnyNode",
    "types.SimpleNamespace",
    "typing.Any",
)
_BOOKKEEPING_DICTS = (
    "collections.defaultdict",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "mmengine.config.config.ConfigDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "yacs.config.CfgNode",
)


class _Discarded:
    """Stands in for each bookkeeping type, so that none of their code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainDict:
    """Stands in for a subclass of dict, since torch fills only the plain ones."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def read_weights(options: ModelOptions, module: Any) -> StateDict:
    """Read the checkpoint's state dict, less whichever prefix on every key makes it fit `module` best."""
    assert options.checkpoint is not None
    weights = _choose(options.checkpoint, _load(options.checkpoint), options.checkpoint_key)
    own = module.state_dict().keys()
    candidates = []
    for each in (_renamed(weights, lambda key: _WRAPPERS.sub("", key)), weights):
        if "n_averaged" not in own:  # AveragedModel's counter
            each.pop("n_averaged", None)
        shared = os.path.commonprefix(list(each)).split(".")[:-1]  # noqa: RUF071  # these are no paths
        candidates += [each, *(_under(each, ".".join(shared[: depth + 1])) for depth in range(len(shared)))]
    return max(candidates, key=lambda each: len(own & each.keys()))


def load_weights(module: Any, weights: StateDict, name: str, checkpoint: object, arguments: str = "") -> None:
    """Load every tensor, or fail. `arguments` are the --model-kwargs that would help, if any are known."""
    if not (cause := misshapen_weights(module, weights)[1]):
        cause = unmatched_weights(*module.load_state_dict(weights, strict=False))
    if not cause:
        return
    way_out = "If it is that model's, pass the arguments that it was built with as --model-kwargs."
    own = list(module.state_dict())
    prefixes = [key.removesuffix(f".{own[0]}") for key in weights if own and key.endswith(f".{own[0]}")]
    if whole := [prefix for prefix in prefixes if all(f"{prefix}.{key}" in weights for key in own)]:
        way_out = f"To take one part of the file, pass --checkpoint-key {' or '.join(whole)}."
    elif arguments:
        way_out = f"Pass --model-kwargs {arguments}."
    raise BinfeedError(f"{checkpoint} does not fit {name}: {cause}. {way_out}")


def _choose(path: Path, content: object, key: str | None) -> StateDict:
    """Take the state dict that is saved under `key`, or the tensors whose names begin with it."""
    found = _state_dicts(content)
    if not found:
        raise BinfeedError(f"{path} holds no state dict. Save one with {_SAVE_WEIGHTS}.")
    if key in found:
        return found[key]
    usual = [name for name in (*_WEIGHTS_KEYS, *(found if len(found) == 1 else ())) if name in found]
    if not usual:
        raise BinfeedError(f"{path} holds {some_names(list(found))}. Choose one with --checkpoint-key.")
    weights = found[usual[0]]
    if key is None:
        if len(found) > 1:
            note(
                f"{path} holds {' and '.join(found)}. Using {usual[0]}, as timm does. "
                "--checkpoint-key chooses another."
            )
        return weights
    if part := _under(weights, key.removeprefix(f"{usual[0]}.").removesuffix(".")):
        return part
    names = dict.fromkeys([*filter(None, found), *(name.partition(".")[0] for name in weights)])
    raise BinfeedError(f"{path} has no {key!r}. Give --checkpoint-key one of {some_names(list(names))}.")


def _state_dicts(content: object, name: str = "", depth: int = 2) -> dict[str, StateDict]:
    """Find the state dicts, by their keys joined with dots."""
    if not isinstance(content, Mapping) or not content or not all(isinstance(key, str) for key in content):
        return {}
    if all(map(torch.is_tensor, content.values())):
        return {name: _renamed(content, str)}
    found: dict[str, StateDict] = {}
    for key, value in content.items() if depth else ():
        found |= _state_dicts(value, f"{name}.{key}".removeprefix("."), depth - 1)
    return found


def _under(weights: StateDict, prefix: str) -> StateDict:
    return _renamed(weights, lambda key: key[len(prefix) + 1 :] if key.startswith(f"{prefix}.") else None)


def _renamed(weights: Mapping[str, Any], rename: Callable[[str], str | None]) -> StateDict:
    """Rename the tensors, and leave out those that get no name."""
    renamed = OrderedDict((new, value) for key, value in weights.items() if (new := rename(key)))
    # The layers' versions, by which some of them decide whether to convert what they are given.
    if isinstance(versions := getattr(weights, "_metadata", None), Mapping):
        layers = ((rename(f"{layer}."), version) for layer, version in versions.items())
        vars(renamed)["_metadata"] = {new.removesuffix("."): v for new, v in layers if new is not None}
    return renamed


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
            raise BinfeedError(f"{path} {_load_fault(path, error)}") from error


def _load_fault(path: Path, error: Exception) -> str:
    refused = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
    if refused:
        way_out = f"Save only the weights, with {_SAVE_WEIGHTS}."
        return f"holds code ({refused[1]}), which binfeed does not run. {way_out}"
    if "TorchScript" in str(error):
        return "holds code (TorchScript), so it is a whole model. Give it as the model, with no --checkpoint."
    if form := _unreadable_form(path):
        return (
            f"is in {form}, which PyTorch cannot read without the risk of running code. If you trust it, "
            "save it again: torch.save(torch.load(FILE, weights_only=False), NEW_FILE)"
        )
    return "is truncated, or is not a PyTorch or safetensors checkpoint. Copy or save it again."


def _unreadable_form(path: Path) -> str | None:
    """Name the form of a checkpoint that PyTorch's safe loader refuses even when it is whole."""
    with suppress(OSError, EOFError, tarfile.TarError), tarfile.open(path, "r:") as archive:
        if "storages" in archive.getnames():
            return "PyTorch's oldest format, a tar archive"
    with path.open("rb") as file:
        start = file.read(2)
        with suppress(zipfile.BadZipFile, StopIteration), zipfile.ZipFile(file) as zipped:
            pickled = next(name for name in zipped.namelist() if name.endswith("/data.pkl"))
            start = zipped.open(pickled).read(2)
    return f"pickle protocol {start[1]}" if start in (b"\x80\x03", b"\x80\x04", b"\x80\x05") else None


def _plain_data_types() -> list[object]:
    """List the types that training runs save beside the weights: their arguments, and NumPy scores."""
    scalar = np.float64(0).__reduce__()[0]
    dtypes = [
        type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64", "uint8", "bool")
    ]
    return [
        argparse.Namespace,
        np.dtype,
        *dtypes,
        scalar,
        (scalar, "numpy.core.multiarray.scalar"),
        *((_Discarded, name) for name in _BOOKKEEPING),
        *((_PlainDict, name) for name in _BOOKKEEPING_DICTS),
    ]
