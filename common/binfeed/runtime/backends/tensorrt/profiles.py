"""An engine's optimisation profiles: the shapes that a batch runs in."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.core.text import some_names

Shape = tuple[int, ...]

_LISTED = 8


@dataclass(frozen=True)
class Profile:
    """TensorRT's min, opt and max. An engine of one fixed shape has it as all three."""

    index: int
    least: Shape
    best: Shape
    most: Shape

    def nearest_rows(self, rows: int) -> int:
        return min(max(rows, self.least[0]), self.most[0])

    def takes_samples(self, sample_shape: Shape) -> bool:
        return len(sample_shape) == len(self.least) - 1 and all(
            least <= size <= most
            for least, size, most in zip(self.least[1:], sample_shape, self.most[1:], strict=True)
        )

    def __str__(self) -> str:
        sides = zip(self.least, self.most, strict=True)
        return f"[{','.join(str(most) if least == most else f'{least}..{most}' for least, most in sides)}]"


@dataclass(frozen=True)
class Profiles:
    engine: Path
    all: Sequence[Profile]

    def common_shape(self) -> tuple[int | None, ...]:
        """Give the input's shape, with None for each dimension that can vary."""
        sides = zip(*(shape for profile in self.all for shape in (profile.least, profile.most)), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in sides)

    def nearest(self, shape: Shape) -> Profile:
        """Choose the profile with the least padding, then the one tuned closest. It may be too small."""
        fitting = [profile for profile in self.all if profile.takes_samples(shape[1:])]
        if not fitting:
            raise self.refusal(shape)

        def distance(profile: Profile) -> tuple[int, ...]:
            padding = profile.nearest_rows(shape[0]) - shape[0]
            untuned = (abs(best - size) for best, size in zip(profile.best, shape, strict=True))
            return padding < 0, abs(padding), *untuned

        return min(fitting, key=distance)

    def refusal(self, shape: Shape) -> BinfeedError:
        return BinfeedError(
            f"{self.engine} takes {some_names(self.all, _LISTED)}, and not [{','.join(map(str, shape))}]. "
            "Use a shape that it takes, or build an engine for this one."
        )
