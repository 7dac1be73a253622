"""The task for vectors of features: the share of each sample's nearest neighbours that a port keeps."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from binfeed.core.arrays import release_pages
from binfeed.verdict.tasks.task import Closeness, Findings, OutputPair, Task

_NEIGHBOURS = 10
_CLOSE_COSINE = 0.992
_FEWEST_KEPT = 0.5
_MOST_QUERIES = 1000
_GALLERY_CHUNK_ROWS, _GALLERY_CHUNK_VALUES = 1024, 1 << 21


def neighbours_kept(pair: OutputPair) -> dict[str, float]:
    """Give the share of the nearest neighbours, by cosine, that are the same in both runs.

    Up to 1,000 samples are looked up among all the others. Copies of a sample are left out.
    """
    rows = np.flatnonzero(pair.distinct)
    count = min(_NEIGHBOURS, (len(rows) - 1) // 2)
    if count < 1 or pair.run.ndim != 2 or min(pair.reference.shape[1], pair.run.shape[1]) < 2:
        return {}
    queries = np.random.default_rng(0).permutation(len(rows))[:_MOST_QUERIES]
    before = _nearest(pair.reference, rows, queries, count)
    after = _nearest(pair.run, pair.order[rows], queries, count)
    kept = (before[:, :, None] == after[:, None, :]).any(axis=2)
    return {f"of {count} nearest neighbours kept": float(kept.mean())}


def _nearest(
    vectors: NDArray[Any], rows: NDArray[np.int64], queries: NDArray[np.int64], count: int
) -> NDArray[np.int64]:
    """Give [queries, count] places in `rows`, reading a part of the vectors at a time."""
    wanted = _unit(vectors[rows[queries]])
    best = np.zeros((len(queries), 0), np.int64)
    best_cosines = np.zeros((len(queries), 0), np.float32)
    step = max(count + 1, min(_GALLERY_CHUNK_ROWS, _GALLERY_CHUNK_VALUES // vectors.shape[1]))
    for first in range(0, len(rows), step):
        places = np.arange(first, min(first + step, len(rows)))
        cosines = wanted @ _unit(vectors[rows[places]]).T
        release_pages(vectors)
        cosines[queries[:, None] == places] = -np.inf
        candidates = np.hstack([best, np.broadcast_to(places, cosines.shape)])
        cosines = np.hstack([best_cosines, cosines])
        chosen = np.argpartition(cosines, -count, axis=1)[:, -count:]
        best, best_cosines = np.take_along_axis(candidates, chosen, 1), np.take_along_axis(cosines, chosen, 1)
    return best


def _unit(vectors: NDArray[Any]) -> NDArray[np.float32]:
    wide = vectors.astype(np.float64)
    lengths = np.linalg.norm(wide, axis=1, keepdims=True)
    return np.asarray(wide / np.where(lengths, lengths, 1), np.float32)


class Embedding(Task[NDArray[Any]]):
    name = "embedding"
    gate_without_figures: ClassVar = {"min_cosine": 0.99}

    def reads(self, sample_output: NDArray[Any]) -> bool:
        return sample_output.size > 1

    def closeness(self, pair: OutputPair, findings: Findings) -> Closeness:
        ours, theirs = (_unit(each.reshape(len(each), -1)) for each in (pair.reference, pair.run[pair.order]))
        cosine = float((ours * theirs).sum(axis=1).mean())
        return Closeness(1 - cosine, 1 - _CLOSE_COSINE, f"the mean cosine is {cosine:.4f}")

    def explain(self, pair: OutputPair) -> Findings:
        shares = neighbours_kept(pair)
        is_scrambled = any(share < _FEWEST_KEPT for share in shares.values())
        blind_spot = "the embeddings are so alike that the port keeps their cosine, but not most neighbours"
        return Findings(shares=shares, blind_spot=blind_spot if is_scrambled else None)


TASK = Embedding()
