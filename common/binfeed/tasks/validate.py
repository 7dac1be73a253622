"""validate: a dataset and a model to a verdict, by verify, preprocess, two runs and compare."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from binfeed.backends.choose import AUTO, backends_to_try, first_usable, open_session
from binfeed.backends.devices import DeviceUnavailableError
from binfeed.backends.emulated_fp16 import Float16OverflowError
from binfeed.backends.session import Backend, BackendOptions, NoSuchOutputError
from binfeed.batches.options import WriteOptions
from binfeed.batches.reader import BatchSet, require_outside_sets
from binfeed.batches.stream import StreamedSet
from binfeed.core.doubts import accept_flags
from binfeed.core.errors import BinfeedError, UnusableSamplesError, UsageError
from binfeed.core.flags import flag_words, given_flags
from binfeed.core.locks import holding
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks, note
from binfeed.core.publishing import drafting
from binfeed.core.text import counted, shell_command
from binfeed.evaluate.comparison.gates import Gates
from binfeed.evaluate.comparison.result import COMPARISON_FOLDER, Comparison
from binfeed.evaluate.compatibility import check_fit, require_tensor
from binfeed.evaluate.run import Run
from binfeed.evaluate.run_folder import RUN_FOLDER
from binfeed.evaluate.steps import Steps, finished, in_step
from binfeed.evaluate.views import is_video_set
from binfeed.models.engine import EngineModel
from binfeed.models.kinds import find_model, is_converted, is_published, kind_of, with_chosen_recipe
from binfeed.models.live import FunctionModel
from binfeed.models.model import Model, ModelOptions
from binfeed.models.torch_model import TorchModel
from binfeed.openmmlab.config import is_config
from binfeed.recipes.recipe import ConfigRecipe, ImageRecipe
from binfeed.reports.page import withdraw_page
from binfeed.sources.options import NO_OPTIONS
from binfeed.sources.source import Source
from binfeed.tasks.bench import Benched, BenchOptions, calibration_samples, require_not_replaced, running
from binfeed.tasks.broken_list import BROKEN_FILES, require_list_path, store_list
from binfeed.tasks.compare import compare
from binfeed.tasks.compare_layers import compare_layers_command
from binfeed.tasks.inputs import Unprocessed, given_set, unprocessed
from binfeed.tasks.sources import open_source
from binfeed.tasks.verify_dataset import Report, verify

BATCHES, REFERENCE, DEPLOYED, COMPARISON = "batches", "reference", "deployed", "comparison"
PAGE = "report.html"

_COMMAND = "validate"
_TORCH = "torch"
_REFERENCE_BUDGET_S = 1.0
_NAME_IT = "Give the PyTorch model or the ONNX file that it was made from as --reference"


@dataclass(frozen=True, kw_only=True)
class ValidateOptions:
    """`bench` is for the deployed model, but its `model_options` are the reference's too."""

    bench: BenchOptions
    reference: str | Model | None
    on_error: Literal["stop", "skip"]
    gates: Gates


@dataclass(frozen=True)
class Validated:
    """`next_step` is a sentence with the command to try after a FAIL, where any could help."""

    deployed: Benched
    comparison: Comparison
    page: Path
    next_step: str | None = None


def validate(
    target: Path, model: str | Model, out: Path, options: ValidateOptions, show: Callable[[Report], None]
) -> Validated:
    """Judge a model against its reference. `show` gets verify's findings as soon as there are any."""
    require_outside_sets(out, "-o")
    has_class_map = options.bench.source_options.has_class_map
    asked = replace(options.bench, task=options.gates.task, made_by=_COMMAND, has_class_map=has_class_map)
    with holding(out):
        COMPARISON_FOLDER.of(_COMMAND).withdraw(out / COMPARISON)  # so that a failure leaves no earlier PASS
        withdraw_page(out / PAGE, _COMMAND)
        return _validate(target, model, out, replace(options, bench=asked), show)


def _validate(
    target: Path, model: str | Model, out: Path, options: ValidateOptions, show: Callable[[Report], None]
) -> Validated:
    remarks, asked, skip = Remarks(), options.bench, options.on_error == "skip"
    batch_set = given_set(target, [*asked.dataset_flags(), *(["--on-error skip"] if skip else [])])
    for name in (*([] if batch_set else [BATCHES]), REFERENCE, DEPLOYED, COMPARISON):
        require_outside(target, out / name, "-o")
    (model, deployed), (reference, on_set), backend = _find_sides(model, options, batch_set, remarks)
    data = batch_set or unprocessed(target, asked.source_options, reference, asked.model_options)
    _require_fit(target, data, model, backend, reference, deployed)
    for name in (REFERENCE, DEPLOYED):
        with drafting(RUN_FOLDER.of(_COMMAND), out / name):
            pass

    source = data.source if isinstance(data, Unprocessed) else open_source(target, only_checking=True)
    if isinstance(data, Unprocessed):
        require_not_replaced(asked, out / BATCHES)
        # A stream checks each sample as it goes, but what is to be skipped must be known before.
        broken = set() if asked.stream and not skip else _verify(source, out, show, skip=skip)
        if asked.stream and data.recipe and data.recipe != model.recipe:  # for the command that repeats it
            steps = replace(
                deployed.model_options, recipe=data.recipe.name, recipe_changes=data.recipe.changes
            )
            deployed = replace(deployed, model_options=steps)
        writing = WriteOptions(
            on_error=options.on_error, exclude=broken, subset=asked.subset, made_by=_COMMAND
        )
        data = data.stream(writing) if asked.stream else data.preprocess(out / BATCHES, writing)
    else:
        _verify(source, out, show, skip=None)
    streamed = data if isinstance(data, StreamedSet) else None
    layers = compare_layers_command(
        reference,
        model,
        data.path,
        precision=deployed.backend_options.precision,
        options=on_set.model_options,
        keep_float=deployed.backend_options.keep_float,
        allow_mismatch=deployed.allow_mismatch,
    )
    layers = None if streamed else layers  # it reads a stored set
    sizes: list[int] = []
    # The port goes first: it is the one that may fail, and the reference is the slower.
    note(f"Running {model.name} with {backend.name}.")
    sides = (
        running(model, data.path, data, out / DEPLOYED, deployed, remarks, sizes.extend),
        _running_reference(reference, data, out / REFERENCE, on_set, sizes, options.gates),
    )
    try:
        if streamed:
            streamed.share(len(sides))
        run, _ = in_step(*sides) if streamed else map(finished, sides)
    except Float16OverflowError as error:
        if layers:
            error.args = (f"{error}\nTo see every layer: {layers}",)
        raise
    except UnusableSamplesError:
        if not skip:
            _verify(source, out, show, skip=False)  # which lists them all
        raise
    if streamed and run.conflicting_samples and not skip:
        _verify(source, out, show, skip=False)  # which refuses copies of a file under two labels
    if streamed and not (skip or streamed.subset) and (out / BROKEN_FILES).exists():
        with suppress(BinfeedError):  # an earlier list goes, as after verify, unless it is someone else's
            require_list_path(out / BROKEN_FILES, source.dataset, (), whole_root=False)
            store_list(out / BROKEN_FILES, ())
    comparison = compare(
        out / REFERENCE,
        out / DEPLOYED,
        options.gates,
        out=out / COMPARISON,
        made_by=_COMMAND,
        page=out / PAGE,
        streamed=streamed,
    )
    next_step = layers and f"To find the layers behind it: {layers}"
    figure = None if streamed or run.calibrated_samples else comparison.worst.figure
    if deployed.backend_options.calibration and figure:
        next_step = (
            f"To mend its {figure.kind.title}: {_quantize_command(model, deployed, run, options.gates, out)}"
        )
    return Validated(Benched(run, out / DEPLOYED), comparison, out / PAGE, next_step)


def _quantize_command(model: Model, options: BenchOptions, run: Run, gates: Gates, out: Path) -> str:
    """Write the command that keeps the fewest layers in float with which an INT8 port should pass."""
    flags = given_flags(options.backend_options)
    words: list[str | Path] = ["binfeed", "quantize", model.name, *options.model_options.flags()]
    words += [*flags["calibration"], *flags.get("keep_float", []), *flags.get("output_name", [])]
    words += ["--target", "tensorrt" if run.device.startswith("cuda") else "cpu"]
    words += ["--batches", Path(run.batch_set.path), *flag_words(Gates(max_drop=gates.max_drop))]
    words += ["--allow-mismatch"] if options.allow_mismatch else []
    return shell_command([*words, *accept_flags(), "-o", out / "int8.onnx"])


def _find_sides(
    model: str | Model, options: ValidateOptions, batch_set: BatchSet | None, remarks: Remarks
) -> tuple[tuple[Model, BenchOptions], tuple[Model, BenchOptions], Backend]:
    """Find the port and its reference, each with the options that would bench it, and the port's backend."""
    asked = options.bench
    on_set = asked if asked.stream else replace(asked, source_options=NO_OPTIONS, subset=None)
    # The options of a port that has a reference of its own are that reference's.
    is_port = options.reference is not None or (isinstance(model, str) and is_converted(model))
    if (
        is_port
        and isinstance(model, str)
        and kind_of(model).options & given_flags(asked.model_options).keys()
    ):
        raise UsageError(
            f"With --reference, {asked.model_options.flags()[0]} could mean {model} or the reference. Export "
            "the port with export-model, and give that file as --model. The options are then the reference's."
        )
    deployed = replace(on_set, model_options=ModelOptions()) if is_port else on_set
    model = find_model(model, deployed.model_options)
    backend = _deployed_backend(model, deployed, remarks)
    deployed = replace(deployed, backend=backend.name)
    if isinstance(model, TorchModel) and not is_port:
        reference: Model = model
    elif model.recipe is None:
        reference = _find_reference(model, options.reference, asked.model_options, remarks)
    else:
        plain = replace(asked.model_options, recipe=None, recipe_changes={})
        reference = _find_reference(model, options.reference, plain, remarks)
        model = with_chosen_recipe(model, asked.model_options)
        reference, its_options = _with_recipe_of(model, reference, asked.model_options)
        on_set = replace(on_set, model_options=its_options)
        deployed = replace(deployed, model_options=_recipe_options(asked.model_options))
    if batch_set:
        reference = reference.for_input(str(batch_set.dtype), batch_set.sample_shape)
    elif model.recipe:
        reference = reference.for_input(model.recipe.dtype)
    # What either side says of its outputs holds for both, since a converter often drops it.
    task = model.task or reference.task
    model = replace(model, task=task, class_names=model.class_names or reference.class_names)
    reference = replace(reference, task=task, class_names=reference.class_names or model.class_names)
    return (model, deployed), (reference, on_set), backend


def _deployed_backend(model: Model, options: BenchOptions, remarks: Remarks) -> Backend:
    """Choose as bench would, but the reference's own backend only by name or by need. Nothing is built."""
    candidates = backends_to_try(model, options.backend, options.device, options.backend_options)
    if options.backend == AUTO:
        candidates = [each for each in candidates if each[0].name != _TORCH] or candidates
    backend, passed_over = first_usable(candidates, options.backend_options)
    if backend.name == _TORCH:
        remarks.note("The reference runs in PyTorch too, so the verdict says nothing of an export.")
    elif options.backend == AUTO:
        note(" ".join([f"The deployed backend is {backend.name}.", "\n".join(passed_over)]).rstrip())
    return backend


def _find_reference(
    model: Model, named: str | Model | None, options: ModelOptions, remarks: Remarks
) -> Model:
    """Find the reference of a model's file. One that the file itself names must have the file's weights."""
    if model.untrained:
        raise BinfeedError(f"{model.name} is untrained, so it has no accuracy to keep. Time it with bench.")
    origin = model.origin()
    name = named or _stored_name(model, origin and origin.name)
    reference = find_model(name, options)
    if not reference.forms & {"torch", "onnx", "function"}:
        raise UsageError(
            f"The reference runs in PyTorch or ONNX Runtime, and {reference.name} is "
            f"{reference.description}. To compare two such files, bench both and compare the runs."
        )
    if not isinstance(reference, TorchModel):
        if reference.untrained:
            raise BinfeedError(f"{reference.name} is untrained, so it has no accuracy to keep. Name another.")
        if origin and (other := reference.origin()) and other.weights_sha256 != origin.weights_sha256:
            remarks.note(f"{model.name} and {reference.name} were made from different weights.")
        return reference
    used = (
        options.checkpoint
        or f"{reference.name}'s {'published' if is_published(reference.name) else 'own'} weights"
    )
    if origin is None or (reference.is_live and origin.weights_sha256 != reference.sha256):
        remarks.note(
            f"The reference is {reference.name}. Whether {model.name} has the same weights is unknown."
        )
    elif origin.weights_sha256 == reference.sha256:
        remarks.note(f"The reference is {reference.name}, with the weights that {model.name} was made from.")
    elif named:
        remarks.note(f"{model.name} was not made from {used}, so the verdict covers a change of weights too.")
    else:
        raise BinfeedError(
            f"{model.name} was made from weights with the SHA-256 {origin.weights_sha256}, and that of "
            f"{used} is {reference.sha256}. Give the export's --checkpoint and --checkpoint-key, "
            f"or pass --reference {name} to use these all the same."
        )
    return reference


def _with_recipe_of(file: Model, reference: Model, options: ModelOptions) -> tuple[Model, ModelOptions]:
    """Give a file's recipe to the model that it was exported from, or to a reference that has none.

    The options that come back would choose that recipe again.
    """
    origin, recipe = file.origin(), file.recipe
    is_origin = origin is not None and origin.name == reference.origin_name
    if not isinstance(recipe, ImageRecipe) or recipe.dtype == "int8" or (reference.recipe and not is_origin):
        return with_chosen_recipe(reference, options), options
    if recipe != reference.recipe:
        options = replace(options, recipe=recipe.name, recipe_changes=recipe.changes)
    return reference.with_recipe(recipe), options


def _recipe_options(options: ModelOptions) -> ModelOptions:
    return ModelOptions(recipe=options.recipe, recipe_changes=options.recipe_changes)


def _stored_name(model: Model, name: str | None) -> str:
    if name is None and isinstance(model, EngineModel) and model.metadata:
        raise BinfeedError(
            f"The weights of {model.name}, an engine of {model.metadata.model}, cannot be checked "
            f"without the exported ONNX file that it was built from. {_NAME_IT}, or put that file beside it."
        )
    if name is None:
        raise BinfeedError(f"{model.name} does not say which model it was made from. {_NAME_IT}.")
    if not is_published(name) or is_config(name) != isinstance(model.recipe, ConfigRecipe):
        raise BinfeedError(f"{model.name} was made from {name}, which is not a published model. {_NAME_IT}.")
    return name


def _require_fit(
    target: Path,
    data: BatchSet | Unprocessed,
    model: Model,
    backend: Backend,
    reference: Model,
    options: BenchOptions,
) -> None:
    """Refuse what either side would, as far as that needs no export, build or preprocessing."""
    calibration_samples(reference if isinstance(model, TorchModel) else model, options)
    made = data if isinstance(data, BatchSet) else data.recipe
    if isinstance(made, BatchSet) and reference.input:
        check_fit(made, reference, reference.input, allow_mismatch=options.allow_mismatch)
    elif made is not None and reference.input:
        require_tensor(target, made, reference, reference.input)
    if made is not None and not isinstance(model, TorchModel | FunctionModel):
        if model.input:
            require_tensor(target, made, model, model.input)
        if not backend.compiles or "engine" in model.forms:
            choices = options.backend_options
            with open_session(model, backend=backend.name, device=options.device, options=choices) as session:
                require_tensor(target, made, model, session.input)
                if isinstance(made, ImageRecipe):
                    session.batch_sizes(options.batch_sizes, 1, made.sample_shape)
    if isinstance(reference, TorchModel) and reference.options.checkpoint:
        from binfeed.models.torch_module import build_module

        build_module(reference)  # fails where the weights are another model's


def _verify(source: Source, out: Path, show: Callable[[Report], None], *, skip: bool | None) -> set[str]:
    """Give the broken samples, if they are to be skipped. `skip` is None where they cannot be."""
    out.mkdir(parents=True, exist_ok=True)
    report = verify(source, out_path=out / BROKEN_FILES)
    show(report if skip is None else replace(report, ways_out=()))
    broken = {finding.source for finding in report.broken}
    if report.layout_fault:
        raise BinfeedError(f"Nothing was measured, because the layout of {source.name} gives no sure labels.")
    if broken and not skip:
        way_out = "" if skip is None else " Fix them, or pass --on-error skip to leave them out."
        raise BinfeedError(
            f"Nothing was measured: the data has {counted(len(broken), 'broken file')}.{way_out}"
        )
    return broken


def _running_reference(
    reference: Model,
    batch_set: BatchSet,
    folder: Path,
    options: BenchOptions,
    port_sizes: list[int],
    gates: Gates,
) -> Steps[Run]:
    """Run the reference. `port_sizes` need to be there only once the first step is taken."""
    options = replace(options, batch_sizes=tuple(port_sizes))
    if gates.max_slowdown is None:  # then the reference's speed is only for information
        size = batch_set.batch_size if is_video_set(batch_set) else port_sizes[0]
        options = replace(
            options, batch_sizes=(size,), time_budget_s=min(options.time_budget_s, _REFERENCE_BUDGET_S)
        )
    plain = BackendOptions(output_name=options.backend_options.output_name)
    # Another runtime's device, such as OpenVINO's npu, is none of PyTorch's.
    device = options.device if options.device is None or options.device.startswith("cuda") else "cpu"
    options = replace(options, backend=_TORCH, device=device, backend_options=replace(plain, tf32=False))
    if reference.input and reference.input.shape[0]:
        options = replace(options, batch_sizes=())  # it has only one
    if isinstance(reference, TorchModel):
        note(f"Running the reference, {reference.name}, with PyTorch in float32.")
    elif isinstance(reference, FunctionModel):
        options = replace(options, backend=AUTO, device=None, backend_options=plain)
    else:
        options = replace(options, backend="onnxruntime", device="cpu", backend_options=plain)
        note(f"Running the reference, {reference.name}, with ONNX Runtime on the CPU.")
    while True:
        try:
            return (yield from running(reference, batch_set.path, batch_set, folder, options, Remarks()))
        except DeviceUnavailableError as error:  # TensorRT may have a GPU that this PyTorch cannot use
            if options.device == "cpu":
                raise
            note(f"The reference runs on the CPU. {error}")
            options = replace(options, device="cpu")
        except NoSuchOutputError as error:
            if not error.has_only_one:  # whose name a converter has changed
                raise
            options = replace(options, backend_options=replace(options.backend_options, output_name=None))
