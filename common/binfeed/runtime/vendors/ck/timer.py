"""What goes into tmp-ck-timer.json: CK's timings, and the accuracy that its postprocessing adds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.text import counted, some_names
from binfeed.runtime.vendors.ck import variables as ck
from binfeed.runtime.vendors.ck.settings import CkSettings

TIMER_FILE = "tmp-ck-timer.json"

_TOP = 5
_LONGEST_CLASS_NAME = 50


@dataclass
class Times:
    """A benchmark's times in seconds. The lists have a value for each batch."""

    setup: float = 0.0
    test: float = 0.0
    loading: list[float] = field(default_factory=list)
    prediction: list[float] = field(default_factory=list)


def timing_keys(times: Times, batch_size: int) -> dict[str, Any]:
    """Give CK's timings. The averages leave out the first batch, which warms up, and the totals do not."""
    steady = times.prediction[1:] or times.prediction
    average = sum(steady) / (len(steady) * batch_size)
    return {
        "setup_time_s": times.setup,
        "test_time_s": times.test,
        "images_load_time_total_s": sum(times.loading),
        "images_load_time_avg_s": sum(times.loading) / (len(times.loading) * batch_size),
        "prediction_time_total_s": sum(times.prediction),
        "prediction_time_avg_s": average,
        "avg_time_ms": average * 1000,
        "avg_fps": 1 / average,
        "batch_time_ms": average * 1000 * batch_size,
        "batch_size": batch_size,
    }


def why_unscored(settings: CkSettings, class_count: int, width: int, *, untrained: bool) -> str | None:
    """Say why there can be no accuracy, for a model with `width` outputs an image."""
    labels = [image.label for image in settings.images if image.label is not None]
    if settings.truth_file is None:
        return f"no val.txt was found beside the images or the class names, or in {ck.AUX}"
    if untrained:
        return "the model is untrained"
    if not labels:
        return f"{settings.truth_file} names none of the images"
    if unknown := [image.original for image in settings.images if image.label is None]:
        return f"{settings.truth_file} lacks {counted(len(unknown), 'image')} ({some_names(unknown)})"
    if width not in (1, class_count, class_count + 1):
        return f"the model has {width:,} outputs, and there are {counted(class_count, 'class name')}"
    if max(labels) >= class_count:
        return f"{settings.truth_file} has the class {max(labels):,}, and the last is {class_count - 1:,}"
    return None


def accuracy_keys(
    settings: CkSettings, scores: Mapping[str, NDArray[Any]], figures: Mapping[str, float], times: Times
) -> dict[str, Any]:
    """Give the keys of CK's postprocessing. `scores` are by image, and `figures` by their names in a run."""
    frames, title = {}, partial(_class_title, settings.class_names)
    for image in settings.images:
        values = scores[image.entry].astype(np.float64)
        best = np.argsort(-values, kind="stable")[:_TOP].tolist()
        in_top = "yes" if image.label in best else "no"
        frames[image.original] = {
            "topn": [{"index": each, "prob": float(values[each]), "name": title(each)} for each in best],
            "accuracy_top1": "yes" if image.label == best[0] else "no",
            "accuracy_top5": in_top,
            "accuracy_topn": in_top,
            "class_correct": image.label,
            "class_topmost": best[0],
            "file_name": image.original,
        }
    return {
        "accuracy_top1": figures["top1"],
        "accuracy_top5": figures["top5"],
        "execution_time": sum(times.prediction),
        "execution_time_sum": times.setup + times.test,
        "frame_predictions": frames,
    }


def _class_title(names: Sequence[str], index: int) -> str:
    name = names[index] if names else ""
    shown = name if len(name) <= _LONGEST_CLASS_NAME else f"{name[:_LONGEST_CLASS_NAME]}..."
    return f"({index}) {shown}".rstrip()
