"""The options that turn outputs into boxes or pixels. Every script imports this, so it is light."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass

from binfeed.core.flags import option
from binfeed.core.options import listed, numbers, text

DETECTION = "detection"
DECODERS = ("yolov5", "yolov8", "yolox", "end2end", "detr", "rt-detr", "boxes")
FORMS = ("xyxy", "yxyx", "xywh", "cxcywh")
UNITS = ("pixels", "normalized", "picture", "picture-normalized")
NUMBERINGS = ("from-0", "from-1", "ids", "coco80", "coco90", "coco91")
MOST_DETECTIONS = 10_000

_WORDS = {"form": FORMS, "units": UNITS, "numbering": NUMBERINGS}
_DECODER = re.compile(r"(.+\.py:[^\W\d]\w*|[\w-]+)(?::([\w,-]+))?")
_two_values = numbers(
    float,
    lambda ends: len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf,
    "the values of black and of white, such as 0,1 or -1,1",
)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """What was said of a model's outputs. None leaves the choice to the model, or to its decoder."""

    decoder: str | None = option("--decoder", None)
    score_threshold: float | None = option("--score-threshold", None)
    nms_iou: float | None = option("--nms-iou", None)
    max_detections: int | None = option("--max-detections", None)
    output_range: str | None = option("--output-range", None)

    @property
    def black_and_white(self) -> tuple[float, float] | None:
        return None if self.output_range is None else _two_values(self.output_range)


NO_DECODING = Decoding()


def split_decoder(decoder: str) -> tuple[str, dict[str, str]]:
    """Give the name in NAME:WORD,WORD, and its words by what they say. Raises ValueError."""
    match = _DECODER.fullmatch(decoder)
    if not match or not (match[1] in DECODERS or ".py:" in match[1]):
        raise ValueError(f"{decoder!r} is not one of {', '.join(DECODERS)} or FILE.py:NAME.")
    given = match[2].split(",") if match[2] else []
    words = {kind: word for word in given for kind, known in _WORDS.items() if word in known}
    if len(words) < len(given):
        choices = "; ".join(", ".join(known) for known in _WORDS.values())
        raise ValueError(f"{decoder!r}. After the colon, give at most one of each: {choices}.")
    return match[1], words


def decoder_name(value: object) -> str:
    split_decoder(decoder := text(value))
    return decoder


def output_range(value: object) -> str:
    return listed(_two_values(value))


def built_in_decoder(stored: str | None) -> str | None:
    """Give the decoder that a model's file names, if it is one of DECODERS. FILE.py:NAME would run code."""
    with suppress(ValueError):
        if split_decoder(stored or "")[0] in DECODERS:
            return stored
    return None
