"""The decoders that a model's file may name. This loads no library."""

import re

DETECTION = "detection"
BUILT_IN_DECODERS = ("yolov5", "yolov8", "yolox", "end2end", "detr", "rt-detr", "boxes")


def built_in_decoder(stored: str | None) -> str | None:
    """Give a built-in decoder's name, with any words after its colon. FILE.py:NAME would run code."""
    name, _, words = (stored or "").partition(":")
    return stored if name in BUILT_IN_DECODERS and re.fullmatch(r"[\w,:=-]*", words) else None
