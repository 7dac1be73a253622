"""Finds the model that a name or path means."""

from binfeed.core.errors import UsageError
from binfeed.core.flags import given_flags
from binfeed.models import engine, onnx, openmmlab, openvino_ir, timm
from binfeed.models.model import Kind, Model, ModelOptions

KINDS = [openmmlab.KIND, openvino_ir.KIND, engine.KIND, onnx.KIND, timm.KIND]
"""The first that claims a name has it, and the last claims every name."""

_NO_OPTIONS = ModelOptions()


def kind_of(name: str) -> Kind:
    return next(kind for kind in KINDS if kind.claims(name))


def find_model(name: str, options: ModelOptions = _NO_OPTIONS) -> Model:
    """Find a model, and download its weights if they are not yet cached. Nothing is built or exported."""
    if options.checkpoint is not None and options.untrained:
        raise UsageError("--checkpoint gives weights and --untrained does without. Pass only one of them.")
    kind = kind_of(name)
    for field, (flag, *_) in given_flags(options).items():
        if field not in kind.options:
            takers = " or ".join(other.description for other in KINDS if field in other.options)
            raise UsageError(f"{flag} goes with {takers}, and {name} is {kind.description}.")
    return kind.find(name, options)
