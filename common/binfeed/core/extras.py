"""Optional dependencies."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from binfeed.core.errors import BinfeedError

_MODULES = {
    "timm": ("torch", "torchvision", "timm", "onnx", "onnxscript"),
    "openmmlab": ("torch", "torchvision", "mmengine", "mmcv", "mmpretrain", "av", "cv2"),
    "opencv": ("cv2",),
    "tensorrt": ("tensorrt", "cuda.bindings", "onnx"),
    "demo": ("skimage",),
    "ray": ("ray",),
}
_SWAP_OPENCV = "Run: pip install --force-reinstall --no-deps 'opencv-python-headless<5'"


def has_extra(extra: str) -> bool:
    """Whether the extra is installed. Imports none of it."""
    return all(map(_is_installed, _MODULES[extra]))


def _is_installed(module: str) -> bool:
    if sys.modules.get(module) is not None:  # find_spec refuses a loaded module that has no spec
        return True
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # the package above it is missing
        return False


def require_extra(extra: str, purpose: str) -> None:
    """Fail in one line when the extra is missing. `purpose` is the subject of that sentence."""
    if not has_extra(extra):
        raise BinfeedError(
            f"{purpose} needs the [{extra}] extra. In binfeed's checkout, run: pip install '.[{extra}]'"
        )


def import_cv2(purpose: str, *, same_bytes: bool = True) -> ModuleType:
    """OpenCV, or the command that repairs it. Pass `same_bytes=False` where it computes no pixels."""
    require_extra("opencv", purpose)
    try:
        cv2 = import_module("cv2")
        version = cv2.__version__  # uninstalling one of several builds leaves an empty folder
    except (ImportError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BinfeedError(
            f"{purpose} needs OpenCV, which does not load ({cause}). "
            f"Its headless build needs no system libraries. {_SWAP_OPENCV}"
        ) from error
    if same_bytes and not version.startswith("4."):
        raise BinfeedError(
            f"{purpose} needs OpenCV 4, since the installed {version} gives other bytes. {_SWAP_OPENCV}"
        )
    return cv2
