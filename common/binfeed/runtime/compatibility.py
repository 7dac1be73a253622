"""Whether a batch set is what a model expects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.execution.resources import total_memory
from binfeed.core.text import byte_size, shell_word, tensor_type
from binfeed.recipes.recipe import IMPORTED, ConfigRecipe, ImageRecipe, Normalisation, Recipe
from binfeed.runtime.conversion import Conversion, plan_conversion, quantisation_of
from binfeed.runtime.models.model import Model, TensorSpec
from binfeed.runtime.views import Feed

_BATCHES_IN_MEMORY = 4


@dataclass(frozen=True)
class Fit:
    """How a set fits a model. `mismatches` spoil the accuracy, and were let through. `notes` may move it."""

    mismatches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    conversion: Conversion | None = None


def check_fit(
    batch_set: BatchSet, model: Model, input_spec: TensorSpec, *, allow_mismatch: bool, converts: bool = False
) -> Fit:
    """Raise BinfeedError if the set does not fit the model, even where the caller `converts` its form."""
    conversion = require_tensor(batch_set.path, batch_set, model, input_spec, converts=converts)
    actual = conversion.taken if conversion else batch_set.parsed_recipe
    if isinstance(actual, ImageRecipe) and actual.quantisation:
        own = quantisation_of(model, input_spec)
        if own not in (None, actual.quantisation):
            fault = _both("scale and zero point", str(actual.quantisation), str(own))
            raise _misfit(batch_set.path, model, [fault], f"Preprocess again with --quantize {own}.")
    fit = _fit_of_recipes(batch_set, actual, model, allow_mismatch=allow_mismatch)
    return (
        replace(fit, notes=[conversion.describe(model), *fit.notes], conversion=conversion)
        if conversion
        else fit
    )


def _fit_of_recipes(batch_set: BatchSet, actual: Recipe | None, model: Model, *, allow_mismatch: bool) -> Fit:
    expected = model.recipe
    if actual is None or actual.name == IMPORTED or expected is None:
        lacking = f"{model.name} stores no" if expected is None else f"{batch_set.path} has no image"
        return Fit(notes=[f"{lacking} recipe, so normalisation and channel order cannot be checked."])
    mismatches, notes = [], []
    if is_turned := {actual.channel_order, expected.channel_order} == {"rgb", "bgr"}:
        orders = (str(recipe.channel_order).upper() for recipe in (actual, expected))
        mismatches.append(_both("channel order", *orders))
    if not same_normalisation(actual.normalisation, expected, turned=is_turned):
        if actual.dtype != "uint8":
            is_alike = isinstance(actual, ImageRecipe) == isinstance(expected, ImageRecipe)
            recipes = actual, expected
            texts = (each.normalisation_text if is_alike else str(each.normalisation) for each in recipes)
            mismatches.append(_both("normalisation", *texts))
        elif expected.dtype == "uint8":
            notes.append(
                f"The set records {actual.normalisation_text}, but it holds plain pixels, and the model "
                f"applies its own {expected.normalisation_text}."
            )
    if mismatches and not allow_mismatch:
        raise _misfit(batch_set.path, model, mismatches, f"{_remake(expected)}, or pass --allow-mismatch.")
    return Fit(mismatches, notes + geometry_notes(actual, expected))


def same_normalisation(applied: Normalisation, expected: Recipe, *, turned: bool = False) -> bool:
    """Compare by effect, for a tensor whose colours may be `turned` against the model's."""
    return (applied.reversed() if turned else applied).matches(expected.normalisation)


def geometry_notes(actual: Recipe, expected: Recipe) -> list[str]:
    """Say how two recipes may sample, resize or crop differently."""
    if isinstance(actual, ImageRecipe) != isinstance(expected, ImageRecipe):
        return [
            f"The set was made with the recipe {actual.name} and the model's is {expected.name}. Their "
            "resizing and cropping are not compared, and may move the accuracy a little."
        ]
    has, wants = actual.geometry, expected.geometry
    if not (steps := [step for step in has | wants if has.get(step) != wants.get(step)]):
        return []
    if isinstance(actual, ImageRecipe):
        listed = ", ".join(f"{step} {has[step]} (the model's: {wants[step]})" for step in steps)
        return [f"The set was made with {listed}, which may move the accuracy a little."]
    return [
        f"The set's pipeline ({actual.name}) differs from the model's ({expected.name}) in "
        f"{', '.join(steps)}, which may move the accuracy."
    ]


def require_tensor(
    path: Path,
    tensors: BatchSet | ImageRecipe,
    model: Model,
    input_spec: TensorSpec,
    *,
    converts: bool = False,
) -> Conversion | None:
    """Check the shape and type alone, of the set at `path` or of the recipe that would make it.

    A caller that `converts` gets any conversion that makes them fit.
    """
    if converts and (conversion := plan_conversion(tensors, model, input_spec)):
        return conversion
    row_shape = tensors.sample_shape
    if isinstance(tensors, BatchSet):
        row_shape = Feed(tensors, input_spec.shape).row_shape
    fits = {"shape": input_spec.takes_samples(row_shape), "type": input_spec.dtype == tensors.dtype}
    faults = [name for name in fits if not fits[name]]
    if not faults:
        return None
    has = tensor_type(tensors.dtype, ("N", *tensors.sample_shape))
    expects = tensor_type(input_spec.dtype, ("N", *(side or "any" for side in input_spec.shape[1:])))
    recipe = tensors.parsed_recipe if isinstance(tensors, BatchSet) else tensors
    way_out = "Run preprocess-images with the --size, --layout and --dtype that the model takes."
    if isinstance(model.recipe, ConfigRecipe) or isinstance(recipe, ConfigRecipe):
        way_out = "Make the set and the model from the same config, with the same --cfg-options."
    elif fits["shape"] and {"uint8", "int8"} & {str(tensors.dtype), str(input_spec.dtype)}:
        way_out = _pair_types(str(tensors.dtype), str(input_spec.dtype), model)
    raise _misfit(path, model, [_both(" and ".join(faults), has, expects)], way_out)


def require_memory(feed: Feed, batch_size: int) -> None:
    needed, memory = batch_size * math.prod(feed.row_shape) * feed.batch_set.dtype.itemsize, total_memory()
    if needed * _BATCHES_IN_MEMORY > memory:
        raise BinfeedError(
            f"A batch of {batch_size:,} takes {byte_size(needed)}, more than a quarter of this machine's "
            f"{byte_size(memory)} of memory. Use a smaller --batch-size."
        )


def _pair_types(set_type: str, input_type: str, model: Model) -> str:
    flag = f"--quantize {shell_word(model.name)}" if input_type == "int8" else f"--dtype {input_type}"
    remake = f"Run preprocess-images with {flag}"
    if model.recipe is None or set_type not in ("float32", "uint8"):  # no export would take this set
        return f"{remake}."
    rebuild = " and build its engine again" if "engine" in model.forms else ""
    return f"{remake}, or export the model with --input {set_type}{rebuild}."


def _remake(expected: Recipe) -> str:
    if isinstance(expected, ConfigRecipe):
        return f"Preprocess again with the model's config, {expected.name}"
    if not (isinstance(expected, ImageRecipe) and expected.model):
        return "Preprocess again with what the model expects"
    name = expected.name if ":" in expected.name else f"timm:{expected.model}"
    return " ".join(["Preprocess again with --recipe", name, *expected.change_flags])


def _both(what: str, has: str, expects: str) -> str:
    return f"{what}: the set has {has}, and the model expects {expects}"


def _misfit(path: Path, model: Model, faults: Sequence[str], way_out: str) -> BinfeedError:
    lines = [f"{path} does not fit {model.name}:", *(f"  {fault}" for fault in faults), way_out]
    return BinfeedError("\n".join(lines))
