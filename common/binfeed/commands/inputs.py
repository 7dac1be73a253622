"""The samples and the model that bench, validate and bench-ck work on."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from binfeed.batches.format import BATCH_SUFFIXES
from binfeed.batches.options import WriteOptions
from binfeed.batches.reader import BatchSet, is_batch_set, open_batches
from binfeed.batches.stream import StreamedSet
from binfeed.commands.keywords import AnyPath
from binfeed.commands.preprocess import preprocess, stream_set
from binfeed.commands.sources import open_source
from binfeed.core.errors import BinfeedError, NoSpaceError, SetExistsError, UnusableSamplesError, UsageError
from binfeed.core.progress import note
from binfeed.core.text import counted
from binfeed.data.sources.options import SourceOptions
from binfeed.data.sources.source import Source
from binfeed.recipes.recipe import ConfigRecipe, ImageRecipe, recipe_title
from binfeed.runtime.models.device_file import device_model
from binfeed.runtime.models.hub import WeightsUnavailableError
from binfeed.runtime.models.kinds import find_model, is_published
from binfeed.runtime.models.live import BatchFunction, live_model
from binfeed.runtime.models.model import DEFAULT_MODEL, NAME_A_RECIPE, Model, ModelOptions

AnyModel = AnyPath | BatchFunction


@dataclass(frozen=True)
class SetMaker:
    """Makes a set of a dataset, stored or streamed. A `recipe` of None leaves every step to its config."""

    source: Source
    recipe: ImageRecipe | None

    def preprocess(self, out: Path, options: WriteOptions, *, way_out: str = "", **choices: Any) -> BatchSet:
        """Make a set of the command's own at `out`, which is kept, and made again when the samples change.

        `way_out` says how to use the options of the preprocess commands, where the caller lacks them.
        """
        options = replace(options, existing="refresh")
        try:
            result = preprocess(self.source, out, recipe=self.recipe, options=options, **choices)
        except NoSpaceError as error:
            raise NoSpaceError(
                f"{error} bench and validate need no batches on disk with --stream."
            ) from error
        except (UnusableSamplesError, SetExistsError) as error:
            if not way_out:
                raise
            flag = "--overwrite" if isinstance(error, SetExistsError) else "--on-error"
            raise type(error)(f"{error}\n{flag} is an option of {self.source.command}: {way_out}") from error
        batch_set = result.written.batch_set
        if result.written.files_written:
            title = recipe_title(batch_set.recipe)
            note(f"Preprocessed {self.source.path} into {out}, with the recipe {title}.")
        else:
            note(f"Reusing the {counted(batch_set.sample_count, result.noun)} in {out}.")
        return batch_set

    def stream(self, options: WriteOptions) -> StreamedSet:
        """Give the set that `preprocess` would, with nothing written."""
        streamed = stream_set(self.source, recipe=self.recipe, options=options)
        samples = counted(streamed.sample_count, self.source.noun)
        note(f"Streaming {samples} from {self.source.path}, with the recipe {recipe_title(streamed.recipe)}.")
        return streamed


def given_set(target: Path, dataset_flags: list[str]) -> BatchSet | None:
    """Open the batch set at `target`, or give None for a dataset. `dataset_flags` do not go with a set."""
    # Batch files without their hidden metadata get the reader's advice, not "no images".
    if not (is_batch_set(target) or any((target / f"test_0{suffix}").exists() for suffix in BATCH_SUFFIXES)):
        return None
    batch_set = open_batches(target)
    if "--stream" in dataset_flags:
        raise UsageError(
            f"{target} is a batch set, and --stream reads a dataset in place of one. Leave it out."
        )
    if dataset_flags:
        raise UsageError(
            f"{target} is a batch set, which has its samples and labels, and {dataset_flags[0]} is for a "
            "folder of samples. Give it to the preprocess command instead."
        )
    return batch_set


def open_dataset(target: Path, options: SourceOptions, model: Model, model_options: ModelOptions) -> SetMaker:
    """Open the dataset at `target`, to be preprocessed as `model` expects."""
    task = options.labelling.task or model.task
    options = replace(
        options, labelling=replace(options.labelling, model_classes=model.class_names, task=task)
    )
    if model.config_name:
        options = replace(options, config=model.config_name, cfg_options=model_options.cfg_options)
        return SetMaker(open_source(target, options), None)
    source = open_source(target, options)
    if isinstance(model.recipe, ImageRecipe):
        return SetMaker(source, model.recipe)
    if model.recipe:
        command = "preprocess-video" if model.recipe.is_video else "preprocess-images"
        raise BinfeedError(
            f"{target} is not a batch set, and {model.name} needs one made from its config, "
            f"{model.recipe.name}. Run {command} --config, then bench the set that it writes."
        )
    raise BinfeedError(
        f"{target} is not a batch set, and {model.name} stores no recipe to make one with. "
        f"{NAME_A_RECIPE}. Or run preprocess-images with the model's settings, and give its set."
    )


def given_model(given: AnyModel, values: dict[str, Any]) -> str | Model:
    """Give a model's name, or a model of a Python object. A function takes the device out of `values`."""
    if values.get("run") is not None:
        return device_model(given)
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    model = live_model(given, values.get("device"))
    if model.drives_its_device:
        values["device"] = None
    return model


def choose_model(name: str | Model | None, options: ModelOptions, batch_set: BatchSet | None) -> Model:
    """Find the model named, else the set's own or the default, which alone may go without its weights."""
    if name is not None:
        return find_model(name, options)
    recipe = None if batch_set is None else batch_set.parsed_recipe
    if batch_set is not None and isinstance(recipe, ConfigRecipe):
        raise UsageError(
            f"{batch_set.path} was made from the config {recipe.name}, which has no weights. Pass "
            "--model with an ONNX file or an engine, or with that config and --checkpoint FILE."
        )
    if options.cfg_options:
        raise UsageError("--cfg-options changes an OpenMMLab config. Give one as --model.")
    name = (recipe and recipe.model) or DEFAULT_MODEL
    if not is_published(name):
        raise UsageError(f"The set names {name}, which is not a published model. Give the model as --model.")
    try:
        return find_model(name, options)
    except WeightsUnavailableError as error:
        note(f"{error}\nMeanwhile {name} is timed untrained, and no accuracy is reported.")
        return find_model(name, replace(options, untrained=True))
