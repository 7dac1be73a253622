"""Optional dependencies: whether they are here, and how a command that needs one gets it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from types import ModuleType

from binfeed.core.errors import BinfeedError, first_line

_MODULES = {
    "timm": ("torch", "torchvision", "timm", "onnxscript"),
    "openmmlab": ("torch", "torchvision", "mmengine", "mmcv", "mmpretrain", "av", "cv2"),
    "transformers": ("torch", "torchvision", "timm", "onnxscript", "transformers"),
    "opencv": ("cv2",),
    "openvino": ("openvino",),
    "litert": ("ai_edge_litert",),
    "tensorrt": ("tensorrt", "cuda.bindings"),
    "loadgen": ("mlperf_loadgen",),
    "parquet": ("pyarrow",),
    "ray": ("ray",),
}
EXTRAS = frozenset(_MODULES)
# `--backend auto` requires these only to see whether they work. Make's targets request them for a GPU.
_INSTALLED_ONLY_ON_REQUEST = {"tensorrt"}
_SWAP_OPENCV = "Run: pip install --force-reinstall --no-deps 'opencv-python-headless<5'"

_installer: Callable[[str], None] | None = None
_up_to_date: set[str] = set()


class MissingExtraError(BinfeedError):
    """An extra is not installed."""


@contextmanager
def installing_extras(installer: Callable[[str], None] | None) -> Iterator[None]:
    """Install each extra when the block first requires it.

    `installer` is called even if the extra's modules are here: it alone knows of changed pins and of an
    install that was interrupted. It raises BinfeedError if it fails.
    """
    global _installer
    _installer = installer
    try:
        yield
    finally:
        _installer = None
        _up_to_date.clear()


def request_extra(extra: str) -> None:
    """Install the extra if there is an installer, as there is under Make. Otherwise do nothing."""
    if _installer and extra not in _up_to_date:
        _installer(extra)
        invalidate_caches()
        _up_to_date.add(extra)


def require_extra(extra: str, purpose: str) -> None:
    """Make sure of an extra before importing it, or fail in one line whose subject is `purpose`."""
    if extra not in _INSTALLED_ONLY_ON_REQUEST:
        request_extra(extra)
    if not has_extra(extra):
        raise MissingExtraError(
            f"{purpose} needs the [{extra}] extra. In binfeed's checkout, run: pip install '.[{extra}]'"
        )


def has_extra(extra: str) -> bool:
    """Whether the extra is installed. Imports none of it, and installs nothing."""
    return all(map(_is_installed, _MODULES[extra]))


def _is_installed(module: str) -> bool:
    if sys.modules.get(module) is not None:  # find_spec refuses a loaded module that has no spec
        return True
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # the package above it is missing
        return False


def import_cv2(purpose: str, *, same_bytes: bool = True) -> ModuleType:
    """Import OpenCV 4, or fail with the command that repairs it. With `same_bytes=False` any version does."""
    require_extra("opencv", purpose)
    try:
        cv2 = import_module("cv2")
        version = cv2.__version__  # uninstalling one of several builds leaves an empty folder
    except (ImportError, AttributeError) as error:
        raise BinfeedError(
            f"{purpose} needs OpenCV, which does not load ({first_line(error)}). "
            f"Its headless build needs no system libraries. {_SWAP_OPENCV}"
        ) from error
    if same_bytes and not version.startswith("4."):
        raise BinfeedError(
            f"{purpose} needs OpenCV 4, since the installed {version} gives other bytes. {_SWAP_OPENCV}"
        )
    return cv2
