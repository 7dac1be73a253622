"""What compare-inputs found, in words and as JSON."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from binfeed.batches.reader import BatchSet
from binfeed.core.doubts import accept_flags
from binfeed.core.text import counted, printable, shell_command, some_names
from binfeed.data.images.search.colour_range import ColourRange
from binfeed.recipes.catalog import BY_NAME
from binfeed.recipes.recipe import BLOB, ImageRecipe, steps_of_mode
from binfeed.runtime.vendors.tensor_match import Agreement

_STEPS = {
    "layout": "layout",
    "size": "size",
    "channel_order": "channel order",
    "scale": "scale",
    "mean": "mean",
    "std": "deviation (std)",
    "quantisation": "int8 scale and zero point",
    "crop": "crop share",
    "crop_mode": "crop mode",
    "crop_rounding": "crop rounding",
    "resize_rounding": "resize rounding",
    "pad_value": "pad value",
    "pad_position": "pad position",
    "library": "resize library",
    "interpolation": "resize filter",
    "exif": "EXIF orientation",
}
_TURNS = {
    "transposed": "height and width: theirs are swapped, so each picture is transposed",
    "rows_reversed": "rows: theirs are reversed, bottom to top",
    "columns_reversed": "columns: theirs are reversed, right to left",
}
_RANGES = {
    "limited": "colour range: theirs has black at 16 and white at 235, as when YUV of the limited range is "
    "converted as full range",
    "stretched": "colour range: theirs has 16 as black and 235 as white, as when YUV of the full range is "
    "converted as limited range",
}
_OTHER_PICTURES = (
    "pictures: theirs are what the set's recipe makes of --data, and the set is not, so its pictures or its "
    "libraries were others"
)


class LeftOver(NamedTuple):
    """What a recipe leaves unexplained in `samples` tensors, in grey levels of 255."""

    rms: float
    largest: float
    samples: int


class StepError(NamedTuple):
    """The error in grey levels (root mean square) that a step causes, with any `others` that it needs."""

    rms: float
    others: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class InputComparison:
    """Someone's tensors against a set's. `agreement` is with `recipe`, the best fit, or else with the set.

    `base` is the set's own recipe. Both are None where it is not a list of image steps that can be searched.
    `are_the_sets` tells that the agreement is with the set's stored tensors. No recipe holds a
    `colour_range`, which comes before it, or the tensors' turn, which comes after. `errors` are by step.
    """

    batch_set: BatchSet
    data: Path
    agreement: Agreement
    are_the_sets: bool
    base: ImageRecipe | None
    recipe: ImageRecipe | None
    colour_range: ColourRange | None = None
    errors: Mapping[str, StepError] = field(default_factory=dict)
    left_over: LeftOver | None = None
    png: Path | None = None
    untried: Sequence[str] = ()

    @property
    def exact(self) -> bool:
        return not self.agreement.unexplained

    @property
    def same(self) -> bool:
        return self.exact and not self.differences

    @property
    def differences(self) -> list[str]:
        """What is proven to differ. The steps count only if they reproduce every tensor."""
        if not self.exact:
            return []
        steps = self.step_differences
        if not (steps or self.are_the_sets):
            steps = [_OTHER_PICTURES]
        return [*steps, *_sample_differences(self.agreement, self.batch_set.sources)]

    @property
    def step_differences(self) -> list[str]:
        return list(self.steps.values())

    @property
    def steps(self) -> dict[str, str]:
        """A sentence for each step that differs, the one that causes the largest error first."""
        if not (self.recipe and self.base):
            return {}
        dtype, turn = self.agreement.tensors.dtype, self.agreement.tensors.turn
        found = {step: text for step, text in _TURNS.items() if getattr(turn, step)}
        if self.colour_range:
            found["colour_range"] = _RANGES[self.colour_range]
        if dtype != self.base.dtype:
            found["dtype"] = f"type: theirs is {dtype}, and the set's is {self.base.dtype}"
        # What a crop mode rules out is no mistake of its own.
        moot = steps_of_mode(self.recipe.crop_mode).keys() & BLOB.keys()
        for step, title in _STEPS.items():
            theirs, ours = getattr(self.recipe, step), getattr(self.base, step)
            if theirs != ours and theirs is not None and step not in moot:
                turned = ", in reverse" if step in ("mean", "std") and theirs == ours[::-1] else ""
                values = _value(self.recipe, step), _value(self.base, step)
                found[step] = f"{title}: theirs is {values[0]}, and the set's is {values[1]}{turned}"
        ranked = sorted(found, key=lambda step: -self.errors.get(step, StepError(0)).rms)
        return {step: found[step] for step in ranked}

    @property
    def as_named(self) -> ImageRecipe | None:
        """The recipe as changes to a built-in one, since older sets do not record what was changed."""
        if self.recipe is None:
            return None
        named = BY_NAME.get(self.recipe.name, BY_NAME["resnet50"])
        steps = {step: getattr(self.recipe, step) for step in asdict(named) if step in (*_STEPS, "dtype")}
        return replace(named, model=self.recipe.model).with_changes(steps)

    @property
    def flags(self) -> list[str]:
        """The flags of preprocess-images that follow the recipe."""
        return ["--recipe", named.name, *named.change_flags] if (named := self.as_named) else []

    def to_json(self) -> dict[str, Any]:
        named = self.as_named
        return {
            "same": self.same,
            "exact": self.exact,
            "identical": self.exact and self.agreement.identical,
            "recipe": dict(self.batch_set.recipe)
            if self.recipe == self.base or not named
            else named.to_json(),
            "differences": self.differences,
            "unproven": [] if self.exact else self.step_differences,
            "difference_errors": {
                _title(text): self.errors[step].rms
                for step, text in self.steps.items()
                if step in self.errors
            },
            "flags": self.flags,
            "colour_range": self.colour_range,
            "turn": self.agreement.tensors.turn._asdict(),
            "tensors": len(self.agreement.places),
            "unexplained": list(map(self.agreement.tensors.title, self.agreement.unexplained)),
            "error": self.left_over and self.left_over._asdict(),
            "png": self.png and str(self.png),
        }


def _title(difference: str) -> str:
    return difference.partition(":")[0]


def _value(recipe: ImageRecipe, step: str) -> str:
    value = getattr(recipe, step)
    if step == "crop":
        return f"{value:g} (resized to {int(min(recipe.size) / value)})"
    if value == "blob":
        return "blob (OpenCV's blobFromImage with crop=True)"
    if step in ("layout", "channel_order"):
        return str(value).upper()
    numbers = value if isinstance(value, tuple) else (value,)
    return ",".join(f"{each:.9g}" if isinstance(each, float) else str(each).lower() for each in numbers)


def _sample_differences(agreement: Agreement, sources: Sequence[str]) -> Iterator[str]:
    title, samples, places = agreement.tensors.title, agreement.samples, agreement.places
    if moved := [row for row, sample in places.items() if samples[row] != sample]:
        listed = [sources[samples[row]] for row in places]
        rule = (
            ", as when paths are sorted as plain strings"
            if listed == sorted(sources) != list(sources)
            else ""
        )
        yield (
            f"order of the samples: {len(moved):,} of {len(places):,} are elsewhere{rule}. "
            f"{title(row := moved[0])} is {sources[samples[row]]}, where the set has {sources[places[row]]}"
        )
    counts = Counter(samples.values())
    if missing := [source for sample, source in enumerate(sources) if sample not in counts]:
        yield f"missing samples: they have no tensor for {len(missing):,} ({some_names(missing)})"
    if repeated := [sources[sample] for sample, count in counts.items() if count > 1]:
        yield f"repeated samples: they have several tensors for {len(repeated):,} ({some_names(repeated)})"
    if strangers := [title(row) for row in agreement.extra if row not in samples]:
        yield f"extra tensors: the set has no sample for {len(strangers):,} ({some_names(strangers)})"


def _with_errors(found: InputComparison, differences: Sequence[str]) -> Iterator[str]:
    """Give a line for each difference, with the error that it causes where that is known."""
    steps = found.steps
    errors = {steps[step]: error for step, error in found.errors.items()}
    for difference in differences:
        line = f"  {printable(difference)}"
        if error := errors.get(difference):
            others = ", ".join(_title(steps[step]) for step in error.others)
            line += (
                f" (an error of {error.rms:,.2f} grey levels{f', together with {others}' if others else ''})"
            )
        yield line


def _this_makes(found: InputComparison, verb: str) -> str:
    """Begin the sentence before a command, which cannot make a turn or a colour range."""
    titles = [_title(text) for step, text in found.steps.items() if step in (*_TURNS, "colour_range")]
    if not titles:
        return f"This {verb}"
    return f"No option changes the {' or the '.join(titles)}. Apart from that, this {verb}"


def inputs_summary(found: InputComparison) -> str:
    agreement, count = found.agreement, len(found.agreement.places)
    closely = "bit for bit" if agreement.identical else "to within float32's rounding"
    theirs, ours = printable(agreement.tensors.folder), printable(found.batch_set.path)
    if found.same:
        return f"SAME: {theirs} holds the {counted(count, 'tensor')} of {ours}, {closely}."
    lines = [f"DIFFERENT: {theirs} does not hold the tensors of {ours}."]
    subset = found.batch_set.subset.flags() if found.batch_set.subset else []
    command = "  " + shell_command(
        ["binfeed", "preprocess-images", found.data, "-o", "NEW_SET", *found.flags, *subset, *accept_flags()]
    )
    if found.exact:
        lines += _with_errors(found, found.differences)
        if found.step_differences:
            narrowed = (
                ", in float32" if found.recipe and agreement.tensors.dtype != found.recipe.dtype else ""
            )
            lines += [
                f"{_this_makes(found, 'reproduces')} each of their {counted(count, 'tensor')}, "
                f"{closely}{narrowed}:",
                command,
            ]
    else:
        names = some_names(list(map(agreement.tensors.title, agreement.unexplained)))
        share = f"{len(agreement.unexplained):,} of their {counted(count, 'tensor')}"
        lines.append(f"No recipe that was tried gives {share}: {names}.")
        if left := found.left_over:
            lines += [
                f"The nearest leaves an error of {left.rms:.3g} grey levels (root mean square) and at most "
                f"{left.largest:.3g} in {left.samples:,} of those. "
                + ("It is no proven cause:" if found.step_differences else "It is the set's own recipe."),
                *_with_errors(found, found.step_differences),
            ]
            if found.step_differences:
                lines += [f"{_this_makes(found, 'makes')} the nearest:", command]
        lines += found.untried
    if found.png:
        lines.append(f"Pictures: {printable(found.png)}")
    return "\n".join(lines)
