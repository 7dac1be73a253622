"""bench-ck: CK's variables in, its result files and timer file out."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from binfeed.batches.options import WriteOptions
from binfeed.batches.reader import BatchSet, is_batch_set, open_batches
from binfeed.commands.ck_settings import read_settings
from binfeed.commands.evaluate import evaluate
from binfeed.commands.inputs import SetMaker, choose_model, given_set
from binfeed.commands.recorder import Job
from binfeed.commands.sources import open_source
from binfeed.core.doubts import Caveat, gathering_caveats, left_out
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.files import write_lines
from binfeed.core.locks import holding
from binfeed.core.ownership import require_outside
from binfeed.core.progress import silence
from binfeed.core.text import counted, some_names
from binfeed.data.labels.listing import BY_FOLDERS, Labelling
from binfeed.data.sources.options import SourceOptions
from binfeed.recipes.catalog import BUILT_IN
from binfeed.recipes.recipe import Dtype, ImageRecipe
from binfeed.runtime.backends.choose import AUTO, open_session
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.models.kinds import recipe_named
from binfeed.runtime.models.model import Model, ModelOptions
from binfeed.runtime.vendors.ck import layout
from binfeed.runtime.vendors.ck import variables as ck
from binfeed.runtime.vendors.ck.benchmark import (
    BatchLoop,
    CkRun,
    check_steps,
    clear_results,
    rows_to_feed,
    shape_to_build,
)
from binfeed.runtime.vendors.ck.results import old_results
from binfeed.runtime.vendors.ck.scores import ListedImages, ScoresRunner
from binfeed.runtime.vendors.ck.settings import CkSettings
from binfeed.runtime.vendors.ck.timer import TIMER_FILE, accuracy_keys, timing_keys, why_unscored
from binfeed.verdict.run import Run
from binfeed.verdict.tasks import CLASSIFICATION

_IMAGES_FOLDER = "bench-ck-images"
_DEFAULT_RESULTS = "predictions"


@dataclass(frozen=True, kw_only=True)
class CkOptions:
    """bench-ck's options. Each field is the flag of its name, and fills in a variable that is not set."""

    data: Path | None = None
    model: str | None = None
    recipe: str | None = None
    batch_size: int | None = None
    backend: str = AUTO
    device: str | None = None
    out: Path = Path()
    labelling: Labelling = BY_FOLDERS


def bench_ck(environment: Mapping[str, str], options: CkOptions, say: Callable[[str], None]) -> CkRun:
    """Run CK's benchmark, and write its result files and timer file. Nothing is deleted until the model fits.

    Args:
        environment: CK's variables.
        options: What stands in for those that are not set, and the folder to write to.
        say: Gets a line for each batch, unless CK_SILENT_MODE is on.
    """
    env = ck.Variables(environment)
    _refuse_overruled(options, env)
    env = env.filled({ck.MODEL: options.model, ck.BATCH_SIZE: options.batch_size})
    _require_variables(env, options)
    images = given_set(options.data, options.labelling.flags()) if options.data else None
    model = choose_model(env.text(ck.MODEL), ModelOptions(), images)
    if options.data and not images:
        require_outside(options.data, options.out / _IMAGES_FOLDER, "-o")
    with gathering_caveats() as caveats, holding(options.out):
        return _bench(env, images, model, options, caveats, say)


def _bench(
    env: ck.Variables,
    images: BatchSet | None,
    model: Model,
    options: CkOptions,
    caveats: Sequence[Caveat],
    say: Callable[[str], None],
) -> CkRun:
    named = recipe_named(options.recipe) if options.recipe else None
    if options.data:
        env = _with_images(env, images or options.data, model, named, options)
    settings = read_settings(env, whole_list=options.data is not None).in_order_of(model.class_names)
    batch_set = open_batches(settings.folder) if is_batch_set(settings.folder) else None
    if batch_set and (skipped := list(batch_set.skipped)):
        lacking = f"{counted(len(skipped), 'image')}: {some_names(skipped)}"
        left_out(f"{batch_set.path} was written without {lacking}.")
    if not model.untrained:
        steps = batch_set.image_recipe if batch_set else None
        check_steps(settings.loading, steps, model.name, model.recipe or named)
    results, timer_file = (env.path(ck.RESULTS) or options.out / _DEFAULT_RESULTS, options.out / TIMER_FILE)
    gpu = f"cuda:{env.count(ck.CUDA_DEVICE, 0, lowest=0)}" if env.found(ck.CUDA_DEVICE) else None
    choices = replace(_backend_options(env, settings), sample_shape=shape_to_build(settings.loading, model))

    began = perf_counter()
    with ExitStack() as held:
        if os.path.lexists(results) and not results.is_dir():
            raise BinfeedError(f"{results} is not a folder. Set {ck.RESULTS} to another path.")
        if results.resolve() != options.out.resolve():
            held.enter_context(holding(results))
        stale = old_results(results, [image.entry for image in settings.images])
        session = held.enter_context(
            open_session(model, backend=options.backend, device=options.device or gpu, options=choices)
        )
        loop = BatchLoop(settings, results, rows_to_feed(settings, model, session.input))
        clear_results(timer_file, stale)
        ready = perf_counter()
        loop.run(session, say)
        info = session.info
    loop.times.setup, loop.times.test = ready - began, perf_counter() - ready

    timer = timing_keys(loop.times, settings.batch_size)
    reason = why_unscored(settings, loop.class_count, loop.width, untrained=model.untrained)
    if reason is None:
        run = _scored(settings, ScoresRunner(model, info, loop.scores))
        if figures := {name: figure.value for name, figure in run.results[0].figures.items()}:
            timer |= accuracy_keys(settings, loop.scores, figures, loop.times)
        else:
            reason = f"the labels are in doubt. {' '.join(run.doubts)}"
    caveats = list(dict.fromkeys([*(batch_set.caveats if batch_set else ()), *caveats]))
    if caveats:
        timer["caveats"] = list(map(asdict, caveats))
    write_lines(timer_file, [json.dumps(timer, indent=4, sort_keys=True)])
    return CkRun(
        model=model.name,
        model_type=env.text(ck.MODEL_TYPE),
        backend=info,
        settings=settings,
        demo=bool(batch_set and batch_set.demo),
        caveats=caveats,
        timer=timer,
        no_accuracy_reason=reason,
        results=results,
        timer_file=timer_file,
    )


def _scored(settings: CkSettings, runner: ScoresRunner) -> Run:
    """Score the benchmark as bench would. CK's own files are its record, so the run's folder is not kept."""
    remedy = f"Correct {settings.truth_file}, or what it was made from"
    with TemporaryDirectory() as scratch, silence():
        job = Job(runner=runner, folder=Path(scratch, "run"), made_by="bench-ck", label_remedy=remedy)
        return evaluate(ListedImages(settings), CLASSIFICATION, [job])[0]


def _backend_options(env: ck.Variables, settings: CkSettings) -> BackendOptions:
    plugin = env.path(ck.PLUGIN)
    if plugin and not plugin.is_file():
        raise BinfeedError(f"{env.found(ck.PLUGIN)} is {plugin}, which is not a file. Correct or unset it.")
    return BackendOptions(
        batch_sizes=(settings.padded_size or settings.batch_size,),
        output_name=env.text(ck.OUTPUT_NAME),
        last_output=True,
        plugins=(plugin,) if plugin else (),
    )


def _refuse_overruled(options: CkOptions, env: ck.Variables) -> None:
    """Refuse a flag that the variables would leave unused."""
    rivals = {"model": ck.MODEL, "batch_size": ck.BATCH_SIZE, "data": ck.IMAGES}
    for option, variable in rivals.items():
        if getattr(options, option) is not None and env.found(variable):
            raise UsageError(f"{variable} is set, and --{option.replace('_', '-')} is given. Keep only one.")
    if options.data is None and (flags := ["--recipe"] if options.recipe else options.labelling.flags()):
        raise UsageError(f"{flags[0]} is for the images of --data. Leave it out.")


def _require_variables(env: ck.Variables, options: CkOptions) -> None:
    if options.data:
        return
    required: dict[ck.Names, str] = {
        ck.MODEL: "the engine or ONNX file (or pass --model)",
        ck.IMAGES: "the folder of .rgb8 or .rgbf32 files",
        ck.IMAGE_LIST: f"their list in that folder, usually {layout.IMAGE_LIST}",
        ck.CLASS_NAMES: "a file with a line for each class",
        ck.HEIGHT: "the images' height",
        ck.WIDTH: "the images' width",
    }
    missing = [
        f"  {names if isinstance(names, str) else names[0]}: {meaning}"
        for names, meaning in required.items()
        if not env.found(names)
    ]
    if missing:
        way_out = "Set them, or " + (f"unset {ck.IMAGES} and " if env.found(ck.IMAGES) else "")
        raise UsageError(
            "\n".join(
                ["These variables are not set:", *missing, f"{way_out}pass a folder of photos as --data."]
            )
        )


def _with_images(
    env: ck.Variables, data: BatchSet | Path, model: Model, named: ImageRecipe | None, options: CkOptions
) -> ck.Variables:
    """Fill in the variables for the images `data`, which are preprocessed first if they are photos."""
    if isinstance(data, BatchSet):
        images, data = data, data.path
        set_recipe = images.image_recipe
        if set_recipe is None or not (data / layout.IMAGE_LIST).exists():
            raise BinfeedError(
                f"{data} is a batch set without CK's {layout.IMAGE_LIST}. Give --data the photos, or a "
                "folder from preprocess-images --format ck."
            )
        model_recipe = named or _recipe_for_set(images, set_recipe, model, env)
    else:
        model_recipe = named or _own_recipe(model)
        # Pixels take a quarter of the space, and CK's float32 steps give the recipe's values from them.
        dtype: Dtype = "uint8" if model_recipe.arithmetic == "float32" else "float32"
        set_recipe = replace(model_recipe, dtype=dtype, channel_order="rgb")
        images = _preprocess(data, set_recipe, options)
    class_names = images.path / layout.CLASS_NAMES
    env = env.filled(
        {
            ck.IMAGES: images.path,
            ck.IMAGE_LIST: layout.IMAGE_LIST,
            ck.CLASS_NAMES: class_names if class_names.exists() else None,
            ck.DISK_TYPE: set_recipe.dtype,
            ck.HEIGHT: set_recipe.size[0],
            ck.WIDTH: set_recipe.size[1],
            ck.LAYOUT: model_recipe.layout.upper(),
            ck.BGR: "YES" if model_recipe.channel_order == "bgr" else "NO",
            ck.INPUT_TYPE: model_recipe.dtype,
            ck.SILENT: "YES",
        }
    )
    # Some of these from the user and the rest from a recipe would be nobody's normalisation.
    if set_recipe.dtype == "float32" or env.found(ck.NORMALISATION):
        return env
    return env.filled(
        {ck.SUBTRACT_MEAN: "NO"} if model_recipe.dtype == "uint8" else _normalisation(model_recipe)
    )


def _normalisation(recipe: ImageRecipe) -> dict[ck.Names, object]:
    return {
        ck.NORMALISE: "YES",
        ck.LOWER: 0,
        ck.UPPER: 255 / recipe.scale,
        ck.MEANS: " ".join(map(str, recipe.mean)),
        ck.STDS: " ".join(map(str, recipe.std)),
    }


def _recipe_for_set(
    images: BatchSet, set_recipe: ImageRecipe, model: Model, env: ck.Variables
) -> ImageRecipe:
    """Give the model's recipe, else the set's, unless that would apply a normalisation that nobody chose."""
    if isinstance(model.recipe, ImageRecipe):
        return model.recipe
    is_default = set_recipe.normalisation == BUILT_IN["resnet50"].normalisation
    if set_recipe.dtype == "uint8" and is_default and not env.found(ck.NORMALISATION):
        raise BinfeedError(
            f"{images.path} holds plain pixels, and {model.name} stores no recipe to normalise them with. "
            f"Name it, as in --recipe resnet50, or set {ck.NORMALISE}, {ck.MEANS} and {ck.STDS}."
        )
    return replace(set_recipe, layout="nchw", dtype="float32")


def _own_recipe(model: Model) -> ImageRecipe:
    if not isinstance(model.recipe, ImageRecipe):
        raise BinfeedError(
            f"{model.name} stores no recipe for the photos. Name it, as in --recipe ck-resnet, "
            "or run preprocess-images --format ck with the model's settings and give its folder as --data."
        )
    return model.recipe


def _preprocess(photos: Path, recipe: ImageRecipe, options: CkOptions) -> BatchSet:
    if (photos / layout.IMAGE_LIST).exists() and any(photos.glob("*.rgb*")):
        raise BinfeedError(
            f"{photos} holds CK's files, and no record of their steps. Name it in {ck.IMAGES}."
        )
    out = options.out / _IMAGES_FOLDER
    data = SetMaker(open_source(photos, SourceOptions(labelling=options.labelling)), recipe)
    way_out = "run that with --format ck, for --data."
    return data.preprocess(
        out, WriteOptions(made_by="bench-ck"), way_out=way_out, batch_size=1, file_format="ck"
    )
