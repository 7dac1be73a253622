"""OpenVINO's IR files as a kind of model. One converted from binfeed's ONNX keeps its recipe and origin."""

import os
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from binfeed.core.errors import BinfeedError
from binfeed.core.files import files_sha256
from binfeed.runtime.models.model import Kind, Model, ModelOptions
from binfeed.runtime.models.model_file import Origin, model_file_start
from binfeed.runtime.models.onnx import Metadata
from binfeed.runtime.models.ultralytics import FOLDER_METADATA, folder_metadata


@dataclass(frozen=True, kw_only=True)
class IrModel(Model):
    """An IR model, whose `files` are the .xml file that names it and the .bin file of weights."""

    metadata: Metadata

    forms = frozenset({"ir"})
    description = "an OpenVINO IR file"

    def origin(self) -> Origin | None:
        return self.metadata.origin


def _xml_file(name: str) -> Path | None:
    """Give the .xml file that is named, or the only one in a folder that Ultralytics exported."""
    if name.lower().endswith(".xml"):
        return Path(name)
    found = list(Path(name).glob("*.xml")) if os.path.isfile(os.path.join(name, FOLDER_METADATA)) else []
    return found[0] if len(found) == 1 else None


def _find(name: str, options: ModelOptions) -> Model:
    path = _xml_file(name) or Path(name)
    weights = path.with_suffix(".bin")
    files = path, weights
    model_file_start(path, "The model", "Give the .xml file that OpenVINO's ovc wrote.")
    try:
        net = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise BinfeedError(f"{path} is truncated or damaged ({error}). Copy or convert it again.") from error
    if net.tag != "net":
        raise BinfeedError(f"{path} is not an OpenVINO IR file. Give the .xml file that ovc wrote.")
    if not weights.is_file():
        raise BinfeedError(f"{path} keeps its weights in {weights}, which is missing. Copy the two together.")
    stored = {each.tag: each.get("value", "") for each in net.iterfind("rt_info/framework/*")}
    if net.find("rt_info/model_info") is not None:  # which Ultralytics writes, unlike a neighbour's converter
        stored = folder_metadata(path.parent) | stored
    takes_half = net.find("layers/layer[@type='Parameter']/data[@element_type='f16']") is not None
    metadata = Metadata(path, stored, input_type="float16" if takes_half else "float32")
    return IrModel(
        name=name, sha256=files_sha256(files), files=files, metadata=metadata, **metadata.model_fields()
    )


KIND = Kind(IrModel.description, lambda name: _xml_file(name) is not None, _find)
