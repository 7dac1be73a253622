"""OpenVINO's IR files as a kind of model. One converted from binfeed's ONNX keeps its recipe and origin."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from binfeed.core.errors import BinfeedError
from binfeed.core.files import files_sha256
from binfeed.runtime.models.model import Kind, Model, ModelOptions
from binfeed.runtime.models.model_file import Origin, model_file_start
from binfeed.runtime.models.onnx import Metadata


@dataclass(frozen=True, kw_only=True)
class IrModel(Model):
    """An IR model, whose `files` are the .xml file that names it and the .bin file of weights."""

    metadata: Metadata

    forms = frozenset({"ir"})
    description = "an OpenVINO IR file"

    def origin(self) -> Origin | None:
        return self.metadata.origin


def _find(name: str, options: ModelOptions) -> Model:
    path, weights = files = Path(name), Path(name).with_suffix(".bin")
    model_file_start(path, "The model", "Give the .xml file that OpenVINO's ovc wrote.")
    try:
        net = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise BinfeedError(f"{path} is truncated or damaged ({error}). Copy or convert it again.") from error
    if net.tag != "net":
        raise BinfeedError(f"{path} is not an OpenVINO IR file. Give the .xml file that ovc wrote.")
    if not weights.is_file():
        raise BinfeedError(f"{path} keeps its weights in {weights}, which is missing. Copy the two together.")
    metadata = Metadata(
        path, {each.tag: each.get("value", "") for each in net.iterfind("rt_info/framework/*")}
    )
    return IrModel(
        name=name, sha256=files_sha256(files), files=files, metadata=metadata, **metadata.model_fields()
    )


KIND = Kind(IrModel.description, lambda name: name.lower().endswith(".xml"), _find)
