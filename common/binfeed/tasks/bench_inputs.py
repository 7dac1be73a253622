"""What bench works on: its options, the set, the model, and the folders that it writes."""

import re
from dataclasses import dataclass
from pathlib import Path

from binfeed.backends.choose import BackendName
from binfeed.backends.session import DEFAULT_OPTIONS, BackendOptions
from binfeed.batches.reader import BatchSet, is_batch_set, open_batches
from binfeed.batches.subset import Subset
from binfeed.batches.writer import WriteOptions
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks, note
from binfeed.labels.listing import BY_FOLDERS, Labelling
from binfeed.models.model import Model, WeightsUnavailableError, find_model
from binfeed.recipes.catalog import TIMM_PREFIX
from binfeed.recipes.recipe import ConfigRecipe, ImageRecipe

DEFAULT_MODEL = "resnet50.a1_in1k"
FOLDER_BATCH_SIZE = 16

_LONGEST_NAME_PART = 48


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    model: str | None
    checkpoint: Path | None
    untrained: bool
    backend: BackendName
    device: str | None
    batch_sizes: tuple[int, ...]
    time_budget_s: float
    allow_mismatch: bool
    out: Path | None
    work_dir: Path
    labelling: Labelling = BY_FOLDERS
    subset: Subset | None = None
    backend_options: BackendOptions = DEFAULT_OPTIONS
    cfg_options: tuple[str, ...] = ()

    def folder_flags(self) -> list[str]:
        """The words that say how to read a folder of images."""
        return [*self.labelling.flags(), *(self.subset.flags() if self.subset else [])]


def open_set(source: Path) -> BatchSet | None:
    """The batch set at `source`, or None for what should be a folder of images."""
    if not source.is_dir():
        cause = "is not a folder" if source.exists() else "does not exist"
        raise BinfeedError(f"{source} {cause}. Give a batch set, or a folder of images.")
    # Batch files without their hidden metadata get the reader's advice, not "no images".
    return open_batches(source) if is_batch_set(source) or (source / "test_0.bin").exists() else None


def require_own_labels(
    batch_set: BatchSet | None, labelling: Labelling, subset: Subset | None = None
) -> None:
    if batch_set is not None and (flags := labelling.flags() or (subset.flags() if subset else [])):
        raise UsageError(
            f"{batch_set.path} is a batch set, which has its labels, and {flags[0]} is for a folder of "
            "images. Give it to preprocess-images instead."
        )


def choose_model(batch_set: BatchSet | None, options: BenchOptions, remarks: Remarks) -> Model:
    """The model asked for; else the set's own or the default, which alone may go without its weights."""
    if options.model is not None:
        return find_model(
            options.model,
            checkpoint=options.checkpoint,
            untrained=options.untrained,
            cfg_options=options.cfg_options,
        )
    if batch_set is not None and (config := ConfigRecipe.from_json(batch_set.recipe)):
        raise UsageError(
            f"{batch_set.path} was made from the config {config.name}, which has no weights. Pass "
            "--model with an ONNX file or an engine, or with that config and --checkpoint FILE."
        )
    if options.cfg_options:
        raise UsageError("--cfg-options changes an OpenMMLab config. Give one as --model.")
    recipe = None if batch_set is None else ImageRecipe.from_json(batch_set.recipe)
    name = (recipe and recipe.model) or DEFAULT_MODEL
    try:
        return find_model(name, checkpoint=options.checkpoint, untrained=options.untrained)
    except WeightsUnavailableError as error:
        remarks.warn(f"{error}\nMeanwhile {name} is timed untrained, and no accuracy is reported.")
        return find_model(name, untrained=True)


def folder_recipe(source: Path, model: Model) -> ImageRecipe:
    if model.config_recipe:
        command = "preprocess-video" if model.config_recipe.is_video else "preprocess-images"
        raise BinfeedError(
            f"{source} is not a batch set, and {model.name} needs one made from its config, "
            f"{model.config_recipe.name}. Run {command} --config, then bench the set that it writes."
        )
    if model.recipe is None:
        raise BinfeedError(
            f"{source} is not a batch set, and {model.name} stores no recipe to make one with. "
            "Run preprocess-images with the model's settings, then bench the set that it writes."
        )
    return model.recipe


def preprocess_folder(source: Path, recipe: ImageRecipe, options: BenchOptions) -> BatchSet:
    """The images as a set of bench's own, which is kept, and made again when they change."""
    from binfeed.tasks.preprocess_images import preprocess_images

    name = _name(
        source.resolve().name,
        _subset_name(options.subset),
        recipe.name.removeprefix(TIMM_PREFIX),
        "uint8" if recipe.dtype == "uint8" else None,
    )
    out = options.work_dir / "batches" / name
    try:
        result = preprocess_images(
            source,
            out,
            recipe=recipe,
            batch_size=FOLDER_BATCH_SIZE,
            labelling=options.labelling,
            options=WriteOptions(existing="refresh", subset=options.subset),
        )
    except BinfeedError as error:
        if flag := re.search("--(on-error|exclude|overwrite)", str(error)):
            advice = (
                f"{flag[0]} is an option of preprocess-images: run that, then bench the set that it writes."
            )
            raise BinfeedError(f"{error}\n{advice}") from error
        raise
    if result.written.files_written:
        note(f"Preprocessed {source} into {out}, with the recipe {recipe.name}.")
    return result.written.batch_set


def run_folder(source: Path, model: Model, options: BenchOptions) -> Path:
    """-o, or a name made of what was asked for, so that runs to be compared lie side by side."""
    name = _name(
        source.resolve().name,
        _subset_name(options.subset),
        model.short_name,
        options.checkpoint.stem if options.checkpoint else None,
        "untrained" if model.untrained else None,
        None if options.backend == "auto" else options.backend,
        options.device,
        options.backend_options.precision,
        None if options.backend_options.tf32 else "no-tf32",
        None if options.backend_options.dla_core is None else f"dla{options.backend_options.dla_core}",
        options.backend_options.output_name,
    )
    folder = options.out or options.work_dir / "runs" / name
    require_outside(source, folder, "-o" if options.out else "--work-dir")
    return folder


def _subset_name(subset: Subset | None) -> str | None:
    """`limit100-seed0`, so that a subset's batches and run never replace the whole folder's."""
    return "".join(subset.flags()).replace("--", "-") if subset else None


def _name(*parts: str | None) -> str:
    plain = (re.sub(r"[^\w.-]+", "_", part).strip(".-") for part in parts if part)
    return "-".join(part.encode()[:_LONGEST_NAME_PART].decode(errors="ignore") for part in plain if part)
