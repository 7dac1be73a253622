from dataclasses import dataclass

from binfeed.images.cifar.choice import NO_CHOICE, CifarChoice
from binfeed.sources.options import SourceOptions


@dataclass(frozen=True, kw_only=True)
class Selection(SourceOptions):
    cifar: CifarChoice = NO_CHOICE
