"""Gathers the values of keywords.py's options into what each wing takes. Wings load only when called."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from binfeed.batches.subset import Subset
from binfeed.core.decoding import Decoding
from binfeed.core.errors import UsageError
from binfeed.core.flags import flag_words, from_keywords
from binfeed.core.progress import note
from binfeed.data.labels.listing import Labelling
from binfeed.data.sources.options import SourceOptions
from binfeed.recipes.recipe import ImageRecipe, step_keyword

if TYPE_CHECKING:
    from binfeed.data.sources.source import Source
    from binfeed.runtime.backends.session import BackendOptions
    from binfeed.runtime.models.model import ModelOptions
    from binfeed.runtime.vendors.command import Command
    from binfeed.verdict.comparison.gates import Gates

Values = Mapping[str, Any]

WITHOUT_A_DEVICE = dict.fromkeys(("layout", "dtype", "quantize", "device", "precision"))
"""With --run these options describe the device, and neither the set nor the reference."""


def gates_of(values: Values) -> "Gates":
    from binfeed.verdict.comparison.gates import Gates

    return from_keywords(Gates, values)


def decoding_of(values: Values) -> Decoding:
    return from_keywords(Decoding, values)


def backend_options_of(values: Values) -> "BackendOptions":
    from binfeed.runtime.backends.session import BackendOptions

    return from_keywords(BackendOptions, values)


def command_of(values: Values) -> "Command | None":
    """Give --run, and refuse what goes only with it or only without."""
    from binfeed.runtime.vendors.command import Command

    if values.get("run") is None:
        if flags := flag_words(from_keywords(Command, {**values, **WITHOUT_A_DEVICE, "run": ""})):
            raise UsageError(f"{flags[0]} is for the command of --run. Give that, or leave it out.")
        return None
    flags = flag_words(backend_options_of({**values, "precision": None, "output_name": None}))
    flags += ["--backend"] if values["backend"] != "auto" else []
    if flags := flags or (["--scenario"] if values.get("scenario") else []):
        raise UsageError(f"{flags[0]} is for a backend here, and --run takes its place. Leave one out.")
    return from_keywords(Command, values)


def model_options_of(values: Values) -> "ModelOptions":
    from binfeed.runtime.models.model import ModelOptions

    choice = recipe_choice_of(values)
    return replace(from_keywords(ModelOptions, values), recipe=choice.name, recipe_changes=choice.changes)


def labelling_of(values: Values) -> Labelling:
    return replace(from_keywords(Labelling, values), task=values.get("task"))


def source_options_of(values: Values) -> SourceOptions:
    labelling = labelling_of(values)
    # A command that stops at a missing file need not read a long list of them to its end.
    if "class_map" in values and values.get("on_error", "stop") == "stop" and not values.get("exclude_file"):
        labelling = replace(labelling, needs_every_file=True)
    return replace(from_keywords(SourceOptions, values), labelling=labelling)


def subset_of(values: Values) -> Subset | None:
    limit, per_class, seed = values["limit"], values["per_class"], values["seed"]
    if limit is not None or per_class is not None:
        return Subset(limit=limit, per_class=per_class, seed=seed or 0)
    if seed is not None and not values.get("stop_early"):
        raise UsageError("--seed chooses the samples of --limit or --per-class. Give one of them too.")
    return None


@dataclass(frozen=True)
class RecipeChoice:
    """--recipe, if it was given, and the steps that other flags change."""

    name: str | None
    changes: Mapping[str, Any]

    def recipe_for(self, source: "Source") -> ImageRecipe | None:
        """The recipe, starting from the source's own by default. None where the source decides every step."""
        if (name := self.name or source.default_recipe()) is None:
            return None
        from binfeed.runtime.models.kinds import recipe_named

        recipe = recipe_named(name).with_changes(self.changes)
        if self.name is None and self.changes:
            note(f"No --recipe was given, so the steps that no option sets are those of {name}.")
        elif self.name is None:
            note(f"No --recipe was given, so {name} is used. Other models need other recipes.")
        if recipe.dtype == "uint8" and self.changes.keys() & {"scale", "mean", "std"}:
            note(
                "uint8 batches hold the pixels themselves. The scale, mean and std are recorded, not applied."
            )
        return recipe


def recipe_choice_of(values: Values) -> RecipeChoice:
    steps = (each.name for each in fields(ImageRecipe) if each.name not in ("name", "model"))
    changes = {step: value for step in steps if (value := values.get(step_keyword(step))) is not None}
    if "quantisation" in changes:
        from binfeed.runtime.models.input_quantisation import given_quantisation

        changes = {"dtype": "int8", **changes, "quantisation": given_quantisation(changes["quantisation"])}
    return RecipeChoice(values["recipe"], changes)
