"""Turns the list of dicts that torchvision's detectors return into arrays with a row for each picture."""

from collections.abc import Mapping
from typing import Any

from binfeed.runtime.backends.session import OutputFault

_KEYS = ("boxes", "scores", "labels")
_NOT_TAKEN = OutputFault("is none of a detector's boxes, scores and labels", "Name one of those.")


def are_detections(returned: Any) -> bool:
    """Whether a model returned a dict of boxes, scores and labels for each picture."""
    if not isinstance(returned, list | tuple) or not returned:
        return False
    return all(isinstance(each, Mapping) and each.keys() >= set(_KEYS) for each in returned)


def padded_detections(pictures: Any, library: Any) -> dict[str, Any]:
    """Give `boxes`, `scores` and `labels`, padded with zeros to one length, and each picture's `count`.

    `library` is torch or NumPy. Tensors stay on their device.
    """
    counts = [len(picture["boxes"]) for picture in pictures]
    outputs = {}
    for key in _KEYS:
        members = [library.asarray(picture[key]) for picture in pictures]
        if list(map(len, members)) != counts:
            raise ValueError(f"it gives a picture another number of {key} than of boxes")
        longest = max(members, key=len)
        shape = (len(counts), len(longest), 4) if key == "boxes" else (len(counts), len(longest))
        outputs[key] = library.zeros(shape, dtype=longest.dtype, device=longest.device)
        for row, member in enumerate(members):
            outputs[key][row, : len(member)] = member.reshape(len(member), *shape[2:])
    return outputs | {"count": library.asarray(counts)}


def other_keys(pictures: Any) -> dict[str, OutputFault]:
    """Name what `padded_detections` leaves out, such as masks."""
    return {str(key): _NOT_TAKEN for key in pictures[0] if key not in (*_KEYS, "count")}
