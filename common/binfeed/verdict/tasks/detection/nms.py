"""Non-maximum suppression."""

import numpy as np
from numpy.typing import NDArray

from binfeed.verdict.tasks.detection.boxes import Floats, box_iou

_BLOCK = 128  # so that the thousands of faint boxes after the last one kept are never looked at


def suppress(corners: Floats, labels: NDArray[np.int64], iou: float, most: int) -> list[int]:
    """Give the first `most` boxes that no earlier kept one of their class overlaps by more than `iou`."""
    kept: list[int] = []
    for first in range(0, len(corners), _BLOCK):
        block = np.arange(first, min(first + _BLOCK, len(corners)))
        rivals = np.concatenate([np.array(kept, np.int64), block])
        overlaps = (box_iou(corners[rivals], corners[block]) > iou) & (labels[rivals, None] == labels[block])
        is_suppressed, within_block = overlaps[: len(kept)].any(axis=0), overlaps[len(kept) :]
        for place, row in enumerate(block.tolist()):
            if not is_suppressed[place]:
                kept.append(row)
                is_suppressed |= within_block[place]
        if len(kept) >= most:
            break
    return kept[:most]
