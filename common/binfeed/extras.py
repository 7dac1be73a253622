"""Optional dependencies."""

from importlib.util import find_spec

from binfeed.errors import BinfeedError

_MODULES = {
    "timm": ("torch", "torchvision", "timm", "onnx", "onnxscript"),
    "demo": ("skimage",),
}


def has_extra(extra: str) -> bool:
    """Whether the extra is installed. Imports none of it."""
    return all(find_spec(module) is not None for module in _MODULES[extra])


def require_extra(extra: str, purpose: str) -> None:
    """Fail in one line when the extra is missing. `purpose` is the subject of that sentence."""
    if not has_extra(extra):
        raise BinfeedError(
            f"{purpose} needs the [{extra}] extra. In binfeed's checkout, run: pip install '.[{extra}]'"
        )
