"""What goes into tmp-ck-timer.json: CK's timings, and the accuracy that its postprocessing adds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.core.doubts import DoubtError, doubt
from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, some_names
from binfeed.evaluate.metrics.classification import true_ranks
from binfeed.evaluate.metrics.label_diagnosis import diagnose, diagnose_order, label_causes, shift_causes
from binfeed.vendors.ck import variables as ck
from binfeed.vendors.ck.settings import CkSettings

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


@dataclass(frozen=True)
class Prediction:
    """An image's best classes, and how many classes come before its true one, as bench counts them."""

    classes: list[int]
    scores: list[float]
    rank: float
    finite: bool

    @classmethod
    def of(cls, scores: NDArray[Any], label: int | None) -> Self:
        values = scores.astype(np.float64)
        best = np.argsort(-values, kind="stable")[:_TOP]
        known = label is not None and label < len(values)
        rank = int(true_ranks(values[None], np.array([label]))[0]) if known else math.inf
        return cls(best.tolist(), values[best].tolist(), rank, bool(np.isfinite(values).all()))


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


def why_labels_are_doubted(
    settings: CkSettings, predictions: Sequence[Prediction], class_count: int
) -> str | None:
    """Say why the accuracy is withheld, if the predictions show the labels to be wrong, as bench would."""
    pairs = zip(settings.images, predictions, strict=True)
    once = {image.entry: (image.label, prediction.classes[0]) for image, prediction in pairs}
    labels, predicted = np.array(list(once.values()), np.int64).T
    names = settings.class_names
    causes = [*label_causes(labels, 0, names, class_count), *shift_causes(labels, "")]
    found = diagnose(predicted, labels, class_count, causes) or diagnose_order(
        predicted, labels, class_count, dict(enumerate(names))
    )
    if found is None:
        return None
    way_out = f"Correct {settings.truth_file}, or what it was made from"
    try:
        doubt("doubtful-labels", found.finding, way_out)
    except DoubtError as error:
        return f"the labels are in doubt. {error}"
    return None


def accuracy_keys(settings: CkSettings, predictions: Sequence[Prediction], times: Times) -> dict[str, Any]:
    pairs = list(zip(settings.images, predictions, strict=True))
    if faulty := [image.entry for image, prediction in pairs if not prediction.finite]:
        raise BinfeedError(
            f"The model gave NaN or infinite outputs for {counted(len(faulty), 'image')} "
            f"({some_names(faulty)}). Check the normalisation, and look for an overflow in float16."
        )
    frames = {}
    for image, prediction in pairs:
        in_top = "yes" if prediction.rank < _TOP else "no"
        frames[image.original] = {
            "topn": [
                {"index": index, "prob": score, "name": class_title(settings.class_names, index)}
                for index, score in zip(prediction.classes, prediction.scores, strict=True)
            ],
            "accuracy_top1": "yes" if prediction.rank < 1 else "no",
            "accuracy_top5": in_top,
            "accuracy_topn": in_top,
            "class_correct": image.label,
            "class_topmost": prediction.classes[0],
            "file_name": image.original,
        }
    ranks = np.array(list({image.entry: prediction.rank for image, prediction in pairs}.values()))
    return {
        "accuracy_top1": float(np.mean(ranks < 1)),
        "accuracy_top5": float(np.mean(ranks < _TOP)),
        "execution_time": sum(times.prediction),
        "execution_time_sum": times.setup + times.test,
        "frame_predictions": frames,
    }


def class_title(names: Sequence[str], index: int) -> str:
    name = names[index] if names else ""
    shown = name if len(name) <= _LONGEST_CLASS_NAME else f"{name[:_LONGEST_CLASS_NAME]}..."
    return f"({index}) {shown}".rstrip()
