"""ImageNet's class ids. The package has its own list, since timm's cannot be read without importing torch."""

import re
from functools import cache
from importlib.resources import files

_WNID = re.compile(r"n[0-9]{8}", re.IGNORECASE)


def is_wnid(name: str) -> bool:
    """Whether `name` has the form of a WordNet id, in ImageNet-1k or not."""
    return _WNID.fullmatch(name) is not None


@cache
def imagenet_wnids() -> tuple[str, ...]:
    """The 1,000 WordNet ids of ImageNet-1k, in the order of a model's outputs."""
    return tuple(files("binfeed.labels").joinpath("imagenet_wnids.txt").read_text("ascii").split())


def readable_name(class_name: str) -> str:
    """`tench` for `n01440764`. Any name but an id of ImageNet-1k is returned as it is."""
    return _english_names().get(class_name.lower(), class_name)


@cache
def _english_names() -> dict[str, str]:
    """The first word that Princeton's WordNet has for each id."""
    names = files("binfeed.labels").joinpath("imagenet_names.txt").read_text("ascii").splitlines()
    return dict(zip(imagenet_wnids(), names, strict=True))
