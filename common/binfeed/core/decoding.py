"""The options that turn a detector's outputs into boxes. Every script imports this, so it is light."""

import re
from contextlib import suppress
from dataclasses import dataclass

from binfeed.core.flags import option
from binfeed.core.options import text

DETECTION = "detection"
DECODERS = ("yolov5", "yolov8", "yolox", "end2end", "detr", "rt-detr", "boxes")
FORMS = ("xyxy", "yxyx", "xywh", "cxcywh")
UNITS = ("pixels", "normalized", "picture", "picture-normalized")
NUMBERINGS = ("from-0", "from-1", "ids", "coco80", "coco90", "coco91")
MOST_DETECTIONS = 10_000

_WORDS = {"form": FORMS, "units": UNITS, "numbering": NUMBERINGS}
_DECODER = re.compile(r"(.+\.py:[^\W\d]\w*|[\w-]+)(?::([\w,-]+))?")


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """What was said of a detector's outputs. None leaves the choice to the model, or to its decoder."""

    decoder: str | None = option("--decoder", None)
    score_threshold: float | None = option("--score-threshold", None)
    nms_iou: float | None = option("--nms-iou", None)
    max_detections: int | None = option("--max-detections", None)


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


def built_in_decoder(stored: str | None) -> str | None:
    """Give the decoder that a model's file names, if it is one of DECODERS. FILE.py:NAME would run code."""
    with suppress(ValueError):
        if split_decoder(stored or "")[0] in DECODERS:
            return stored
    return None
