"""Writes a run's detections as COCO's results JSON."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from numpy.typing import NDArray

from binfeed.batches.image_ids import image_ids
from binfeed.batches.reader import BatchSet
from binfeed.core.files import write_lines
from binfeed.verdict.tasks.detection.boxes import Detections, to_xywh

RESULTS = "detections.json"


def write_results(path: Path, stored: NDArray[Any], batch_set: BatchSet) -> None:
    """Write a line for each picture. Where the labels have category ids, other classes are left out."""
    ids = batch_set.class_ids

    def lines() -> Iterator[str]:
        yield "["
        comma = ""
        for image_id, found in zip(image_ids(batch_set), map(Detections.of, stored), strict=True):
            boxes, scores = to_xywh(found.corners).round(4).tolist(), found.scores.round(10).tolist()
            if results := [
                {
                    "image_id": image_id,
                    "category_id": ids[label] if ids else label,
                    "bbox": box,
                    "score": score,
                }
                for label, box, score in zip(found.labels.tolist(), boxes, scores, strict=True)
                if label < len(ids) or not ids
            ]:
                yield comma + msgspec.json.encode(results)[1:-1].decode()
                comma = ","
        yield "]"

    write_lines(path, lines())
