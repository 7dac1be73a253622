"""Whether a model predicts the same at each batch size."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.text import counted, some_names
from binfeed.evaluate.metrics.classification import predictions

_ROUNDING = 0.01  # of the range of a sample's scores: float16 stays within it


def disagreements(scores: Mapping[int, NDArray[Any]], sources: Sequence[str]) -> list[str]:
    """A warning for each batch size whose predictions are not those of the first."""
    if len(scores) < 2:
        return []
    (first_size, first), *others = scores.items()
    expected = predictions(first)
    warnings = []
    for size, other in others:
        changed = np.flatnonzero(predictions(other) != expected).tolist()
        if not changed:
            continue
        meaning = (
            "Their best classes are nearly tied, and the outputs differ no more than rounding explains."
            if all(_are_close(first[row], other[row]) for row in changed)
            else "The outputs differ by more than rounding: look for a layer that mixes a batch's samples, "
            "such as batch norm in training mode or dynamic quantisation, or for dropout left on."
        )
        warnings.append(
            f"Predictions at batch size {size} differ from those at {first_size} for {len(changed):,} of "
            f"{counted(len(sources), 'sample')} ({some_names([sources[row] for row in changed])}). {meaning}"
        )
    return warnings


def _are_close(one: NDArray[Any], other: NDArray[Any]) -> bool:
    wide = one.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return bool(np.abs(wide - other).max() <= _ROUNDING * np.ptp(wide))
