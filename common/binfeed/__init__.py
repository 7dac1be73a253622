"""From a dataset to raw batch files to accuracy and speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from binfeed.core.errors import BinfeedError

if TYPE_CHECKING:
    from binfeed.api import bench, compare, tune, validate
    from binfeed.batches.reader import BatchSet, open_batches
    from binfeed.commands.results import ComparisonResult, Figures, RunResult
    from binfeed.commands.tune import TuneResult

__all__ = [
    "BatchSet",
    "BinfeedError",
    "ComparisonResult",
    "Figures",
    "RunResult",
    "TuneResult",
    "bench",
    "compare",
    "open_batches",
    "tune",
    "validate",
]

_MODULES = ("batches.reader", "commands.results", "api")  # the lightest first


def __getattr__(name: str) -> Any:
    # Lazy, so that `binfeed --help` does not wait for numpy.
    for module in _MODULES if name in __all__ else ():
        if found := getattr(import_module(f"binfeed.{module}"), name, None):
            return found
    raise AttributeError(f"module 'binfeed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
