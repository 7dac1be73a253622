"""What inspect-batches prints for people."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from binfeed.commands.inspect_batches import Inspection, class_title
from binfeed.core.sample import TargetFile
from binfeed.core.text import byte_size, counted, printable, reason_table, tensor_type
from binfeed.recipes.recipe import CUSTOM, IMPORTED, ConfigRecipe, ImageRecipe, Recipe
from binfeed.reports.terminal import aligned

_CLASSES_SHOWN = 20
_EXTREMES_SHOWN = 3
_SKIPPED_SHOWN = 10
_INDENT = 11
_IMAGE_RECIPE_LINES = (
    ("size", "crop", "crop_mode", "crop_rounding", "resize_rounding", "interpolation", "library", "exif"),
    ("pad_value", "pad_position"),
    ("channel_order", "scale", "mean", "std", "arithmetic"),
)


def inspect_summary(found: Inspection) -> str:
    batch_set, subset = found.batch_set, found.contents.settings.subset
    tensor = tensor_type(batch_set.dtype, (batch_set.batch_size, *batch_set.sample_shape))
    sections = {
        "Tensor": [f"{tensor}, layout {printable(batch_set.layout)}"],
        "Recipe": _recipe(found.recipe, batch_set.recipe),
        "Subset": [str(subset).removeprefix("subset ")] if subset else [],
        "Classes": _classes(found),
        "Padding": [_padding(found)],
        "Skipped": _skipped(found),
        "Caveats": list(map(printable, batch_set.caveats)),
        "Values": _values(found),
        "Sheet": [f"{counted(len(found.drawn), found.noun)} in {printable(found.png)}"] if found.png else [],
    }
    lines = [
        f"{printable(batch_set.path)}: {counted(batch_set.sample_count, found.noun)} in "
        f"{counted(len(batch_set), 'file')} ({byte_size(found.total_bytes)})"
        + (", only a demonstration" if batch_set.demo else "")
    ]
    for heading, section in sections.items():
        lines += [f"{'' if place else heading:<{_INDENT}}{line}" for place, line in enumerate(section)]
    return "\n".join(lines)


def _recipe(recipe: Recipe | None, stored: Mapping[str, Any]) -> list[str]:
    """The recipe's name, and its settings as the manifest spells them."""

    def settings(names: tuple[str, ...]) -> str:
        given = (name for name in names if stored.get(name) is not None)
        return "; ".join(f"{name.replace('_', ' ')} {_setting(stored[name])}" for name in given)

    if recipe is None:
        return [IMPORTED if stored.get("kind") == IMPORTED else "of an unknown kind; --json gives it"]
    lines = [recipe.title + (f", for {recipe.model}" if recipe.model and recipe.name != CUSTOM else "")]
    if isinstance(recipe, ConfigRecipe):
        lines.append(", ".join(str(step.get("type")) for step in recipe.pipeline))
        lines.append(settings(("views", "channel_order", "mean", "std")))
    else:
        geometry, padding, colours = _IMAGE_RECIPE_LINES
        lines += map(settings, (geometry, padding, colours[:1] if recipe.dtype == "uint8" else colours))
        if isinstance(recipe, ImageRecipe) and recipe.quantisation:
            lines.append(f"int8 scale and zero point {recipe.quantisation}")
    return [printable(line) for line in lines if line]


def _setting(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_setting, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _classes(found: Inspection) -> list[str]:
    used = [each for each in found.classes if each.samples]
    if not used and isinstance(found.batch_set.targets[0], TargetFile):
        return ["none; the labels are pictures"]
    if not used:
        return ["no boxes" if found.background else "no labels"]
    sizes = found.boxes or {each.label: each.samples for each in used}
    by_size = sorted(used, key=lambda each: -sizes[each.label])
    most, fewest = max(sizes.values()), min(sizes.values())
    largest = counted(most, "box", "boxes") if found.boxes else counted(most, found.noun)
    heading = f"{len(used):,}" + (f" of {len(found.classes):,}" if len(used) < len(found.classes) else "")
    heading += f", with {f'{fewest:,} to ' if fewest < most else ''}{largest} each"
    if found.background:
        heading += f"; {counted(found.background, found.noun)} without boxes"
    if found.unlabelled:
        heading += f"; {counted(found.unlabelled, found.noun)} without a label"
    shown = used if len(used) <= _CLASSES_SHOWN else by_size[:_EXTREMES_SHOWN] + by_size[-_EXTREMES_SHOWN:]
    counts = [(class_title(found.batch_set, each.label), f"{sizes[each.label]:,}") for each in shown]
    rows = reason_table(counts, len(counts)).split("\n")
    if len(shown) < len(used):
        rows.insert(_EXTREMES_SHOWN, f"  ... {len(used) - len(shown):,} more, which --json gives")
    return [heading, *rows]


def _padding(found: Inspection) -> str:
    last = found.contents.files[-1]
    if found.padded_rows:
        return f"{counted(found.padded_rows, 'row')} of zeros at the end of {printable(last.name)}"
    if last.rows < found.batch_set.batch_size:
        return f"none; {printable(last.name)} is short, with {counted(last.rows, 'row')}"
    return "none"


def _skipped(found: Inspection) -> list[str]:
    if not (skipped := found.contents.skipped):
        return ["none"]
    kinds = Counter(sample.kind for sample in skipped)
    table = reason_table([(sample.source, sample.reason) for sample in skipped], _SKIPPED_SHOWN)
    tally = ", ".join(f"{count:,} {printable(kind)}" for kind, count in kinds.most_common())
    return [tally, *table.split("\n")]


def _values(found: Inspection) -> list[str]:
    values = found.values
    heading = f"of every {found.noun}, without padding; the checksums are right"
    if not values.complete:
        total = counted(found.batch_set.sample_count, found.noun)
        heading = f"of a sample only: {values.samples_read:,} of {total}. --all reads every one"
    table = [["channel", "min", "max", "mean", "std", "NaN", "infinite"]]
    for name, *figures, nan, infinite in values.channels:
        texts = ["-" if figure is None else f"{figure:.5g}" for figure in figures]
        table.append([name, *texts, f"{nan:,}", f"{infinite:,}"])
    return [heading, *(f"  {line}" for line in aligned(table))]
