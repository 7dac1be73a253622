"""Files that are slow to make, kept under a name that changes with whatever decides their content."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from binfeed.core.files import cache_folder, files_sha256, write_lines


def cache_path(folder: str, name: str, parts: object, code: Iterable[Path] = ()) -> Path:
    """Name a file in the cache after `name`, the JSON `parts`, and the source files that make it."""
    stem, suffix = re.sub(r"[^\w.-]", "_", Path(name).stem, flags=re.ASCII)[:80], Path(name).suffix
    key = hashlib.sha256(json.dumps([parts, files_sha256(sorted(code))]).encode()).hexdigest()
    return cache_folder(folder) / f"{stem}-{key[:16]}{suffix}"


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Have `make` write the cached file `path`, unless it is there with the bytes that it was made with."""
    receipt = path.with_name(f"{path.name}.sha256")
    with suppress(OSError):
        if receipt.read_bytes().strip() == files_sha256([path]).encode():
            return path
    make(path)
    write_lines(receipt, [files_sha256([path])])
    return path
