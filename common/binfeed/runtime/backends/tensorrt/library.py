"""The only way in to the `tensorrt` package: its import, its logger and its plugins."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from binfeed.core.errors import BinfeedError, first_line, require_file
from binfeed.core.extras import require_extra
from binfeed.runtime.backends.devices import Device, DeviceUnavailableError, require_gpu

SUPPORTED_MAJORS = (10, 11)
OUT_OF_MEMORY = r"out ?of ?memory|insufficient (memory|workspace)"  # as TensorRT's log says it

_REINSTALL = "In binfeed's checkout, run: pip install --upgrade '.[tensorrt]'"
_MOST_MESSAGES = 100
_TURING, _LAST_BEFORE_TURING = (7, 5), ("10.1.", "10.2.", "10.3.", "10.4.")

# TensorRT keeps the first logger that it is given for the life of the process, with no reference to it.
_LOGGERS: list[Any] = []
_REGISTERED: set[str] = set()  # TensorRT refuses to load a plugin library again


def import_tensorrt(device: Device) -> Any:
    """Import TensorRT, or raise DeviceUnavailableError where it cannot run on `device`."""
    require_gpu(device, "TensorRT")  # first, because TensorRT crashes the process where there is no driver
    try:
        require_extra("tensorrt", "TensorRT")
    except BinfeedError as error:
        raise DeviceUnavailableError(str(error)) from error
    try:
        import tensorrt
    except (ImportError, OSError) as error:
        raise DeviceUnavailableError(f"TensorRT does not load: {first_line(error)}. {_REINSTALL}") from error
    if major_version(tensorrt) not in SUPPORTED_MAJORS or tensorrt.__version__.startswith("10.0."):
        raise DeviceUnavailableError(
            f"binfeed works with TensorRT 10.1 to 11, and this is {tensorrt.__version__}. {_REINSTALL}"
        )
    capability = device.compute_capability()
    if capability < _TURING and not tensorrt.__version__.startswith(_LAST_BEFORE_TURING):
        raise DeviceUnavailableError(
            f"TensorRT {tensorrt.__version__} needs a Turing GPU or a later one, and {device} has compute "
            f"capability {capability[0]}.{capability[1]}. TensorRT 10.4 is the last for Volta."
        )
    return tensorrt


def major_version(trt: Any) -> int:
    return int(trt.__version__.partition(".")[0])


def make_logger(trt: Any) -> Any:
    """Make an ILogger that prints nothing, and keeps TensorRT's messages in `errors` and `warnings`."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.warnings: list[str] = []

        def log(self, severity: Any, msg: str) -> None:
            # TensorRT may go on talking to an earlier logger, so whatever any hears goes to the newest.
            newest, levels = _LOGGERS[-1], trt.ILogger.Severity
            if severity in (levels.INTERNAL_ERROR, levels.ERROR):
                kept = newest.errors
            elif severity == levels.WARNING and "logger passed into" not in msg:
                kept = newest.warnings
            else:
                return
            if len(kept) < _MOST_MESSAGES:
                kept.append(" ".join(msg.split()))

        def take_errors(self) -> str:
            """Give the errors since the last call, as one text."""
            errors, self.errors = self.errors, []
            return " ".join(errors) or "it gives no reason"

    _LOGGERS.append(Logger())
    return _LOGGERS[-1]


def load_plugins(trt: Any, paths: Sequence[Path]) -> Any:
    """Register TensorRT's own plugins, and then each library's. Give the logger to go on with."""
    logger = make_logger(trt)
    if not trt.init_libnvinfer_plugins(logger, ""):
        raise BinfeedError(f"TensorRT cannot register its own plugins. {_REINSTALL}")
    for path in paths:
        require_file(path, "The plugin", "Give the plugin's shared library (.so).")
        try:
            if is_dynamic_plugin(path) and (name := str(path.resolve())) not in _REGISTERED:
                logger.errors.clear()
                if not trt.get_plugin_registry().load_library(name):
                    # One that registers itself as well is refused too, so the build or the load decides.
                    logger.warnings.append(f"{path} gave no new plugins. {' '.join(logger.errors)}".strip())
                _REGISTERED.add(name)
        except OSError as error:
            raise BinfeedError(
                f"The plugin {path} does not load: {first_line(error)}. "
                f"Build it for this machine and TensorRT {trt.__version__}."
            ) from error
    return logger


def is_dynamic_plugin(path: Path) -> bool:
    """Load a library for good, and tell whether it waits to be asked for its plugins.

    Such is one for trtexec's --dynamicPlugins. One for --staticPlugins registers them as it loads.
    """
    library = ctypes.CDLL(str(path.resolve()), ctypes.RTLD_GLOBAL)
    return hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
