"""Keeps a reference's outputs in the cache, so that a second port need not wait for them."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from binfeed.core.cache import cache_path
from binfeed.core.errors import BinfeedError
from binfeed.runtime.backends.session import Arrays, Session

_KEPT_BYTES = 1_000_000_000  # of earlier runs. A run adds at most as much again
_BLOCK_BYTES = 4096
_ROUNDING = 1e-4  # of an output's largest value


class RememberingSession(Session):
    """Answers a batch from the cache if the same model has had the same bytes. The first is always run.

    If that one's outputs have changed, so has something that `identity` misses, and nothing is reused.
    """

    def __init__(self, session: Session, identity: object) -> None:
        self._session, self.input, self.further_inputs = session, session.input, session.further_inputs
        code = [
            path for part in ("models", "backends") for path in (Path(__file__).parent / part).glob("*.py")
        ]
        self._folder = cache_path("outputs", "reference", [identity, vars(session.info)], code)
        self._room, self._is_checked, self.reused_rows = _KEPT_BYTES, False, 0
        _trim(self._folder.parent)

    def run(self, inputs: Arrays) -> Arrays:
        path = self._folder / f"{_digest(inputs)}.npz"
        known = _recalled(path)
        if known and self._is_checked:
            self.reused_rows += len(inputs[self.input.name])
            return known
        outputs = self._session.run(inputs)
        if known and _agree(known, outputs):
            self._is_checked = True
            return outputs
        with suppress(OSError, BinfeedError):  # a cache that cannot be written only costs time
            if known:
                for each in self._folder.iterdir():
                    each.unlink()
            self._keep(path, outputs)
        return outputs

    def _keep(self, path: Path, outputs: Arrays) -> None:
        """Write in place, since a zip's checksums tell a file that was cut short."""
        self._room -= sum(each.nbytes for each in outputs.values()) + _BLOCK_BYTES * len(outputs)
        if self._room >= 0:
            self._folder.mkdir(parents=True, exist_ok=True)
            np.savez(path, np.array(list(outputs)), *outputs.values())


def _digest(inputs: Arrays) -> str:
    digest = xxhash.xxh3_128()
    for name, array in inputs.items():
        digest.update(ascii((name, array.dtype.str, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _recalled(path: Path) -> Arrays | None:
    with suppress(Exception), path.open("rb") as file, np.load(file) as stored:  # damage raises many kinds
        if stored.zip.testzip():  # NumPy may stop short of a checksum
            return None
        names, *arrays = stored.values()
        path.touch()
        return dict(zip(names.tolist(), arrays, strict=True))
    return None


def _agree(known: Arrays, outputs: Arrays) -> bool:
    if [(name, each.shape) for name, each in known.items()] != [(n, e.shape) for n, e in outputs.items()]:
        return False
    return all(
        np.allclose(
            known[name], each, rtol=0, atol=_ROUNDING * np.abs(each[np.isfinite(each)]).max(initial=0)
        )
        for name, each in outputs.items()
    )


def _trim(cache: Path) -> None:
    """Delete the files that were used longest ago, until the rest fit."""
    with suppress(OSError):
        files = sorted(((each.stat(), each) for each in cache.glob("*/*.npz")), key=lambda f: -f[0].st_mtime)
        kept = 0
        for status, path in files:
            if (kept := kept + status.st_size + _BLOCK_BYTES) > _KEPT_BYTES:
                path.unlink(missing_ok=True)
