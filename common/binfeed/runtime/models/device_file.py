"""A model's file that only another device can run, such as .om or .rknn."""

import os
from dataclasses import dataclass
from pathlib import Path

from binfeed.core.errors import UsageError
from binfeed.core.files import files_sha256
from binfeed.runtime.models import onnx_model
from binfeed.runtime.models.kinds import is_converted, kind_of
from binfeed.runtime.models.model import Model
from binfeed.runtime.models.model_file import model_file_start


@dataclass(frozen=True, kw_only=True)
class DeviceFile(Model):
    """A file of which only the hash is known."""

    forms = frozenset()
    description = "a device's own file"


def device_model(name: object) -> str | Model:
    """Give the model for a device's command: the name of a file that binfeed can read, or any other file."""
    if not isinstance(name, str | os.PathLike) or not os.path.isfile(name):
        raise UsageError(
            f"--run gives its command a model's file, and {name or '--model'} is none. Give the file that "
            "the device runs. export-model writes an ONNX file."
        )
    name = os.fspath(name)
    if is_converted(name) and (kind_of(name) is not onnx_model.KIND or name.lower().endswith(".onnx")):
        return name
    model_file_start(Path(name), "The model", "")
    return DeviceFile(name=name, sha256=files_sha256([Path(name)]), files=(Path(name),))
