"""From a dataset to raw batch files to accuracy and speed."""

from typing import TYPE_CHECKING, Any

from binfeed.core.errors import BinfeedError

if TYPE_CHECKING:
    from binfeed.batches.reader import BatchSet, open_batches

__all__ = ["BatchSet", "BinfeedError", "open_batches"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `binfeed --help` does not wait for numpy.
    if name in __all__:
        from binfeed.batches import reader

        return getattr(reader, name)
    raise AttributeError(f"module 'binfeed' has no attribute {name!r}")
