"""validate: a dataset and a model to a verdict, by verify, preprocess, two runs and compare."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Unpack

from binfeed.batches.options import WriteOptions
from binfeed.batches.reader import BatchSet, require_outside_sets
from binfeed.commands.bench import BenchOptions, bench_job, require_not_replaced
from binfeed.commands.broken_list import BROKEN_FILES, withdraw_list
from binfeed.commands.compare import compare_runs
from binfeed.commands.compare_layers import compare_layers_command
from binfeed.commands.evaluate import Job, evaluate
from binfeed.commands.inputs import AnyModel, SetMaker, given_model, given_set, open_dataset
from binfeed.commands.keywords import AnyPath, ValidateKeywords
from binfeed.commands.results import ComparisonResult, comparison_result, path_of
from binfeed.commands.settings import gates_of
from binfeed.commands.sources import open_source
from binfeed.commands.verifier import Verifier
from binfeed.core.doubts import accept_flags, accepting
from binfeed.core.errors import UnusableSamplesError
from binfeed.core.flags import flag_words, given_flags
from binfeed.core.locks import holding
from binfeed.core.options import read_options
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks, note
from binfeed.core.publishing import drafting
from binfeed.core.text import shell_command
from binfeed.data.sources.options import NO_OPTIONS
from binfeed.recipes.recipe import ImageRecipe
from binfeed.reports.comparison import comparison_summary
from binfeed.reports.page import withdraw_page
from binfeed.reports.run import results_summary
from binfeed.runtime.backends.choose import AUTO, backends_to_try, first_usable
from binfeed.runtime.backends.emulated_fp16 import Float16OverflowError
from binfeed.runtime.backends.session import Backend
from binfeed.runtime.models.model import Model
from binfeed.runtime.models.reference import Side, find_port, pair_with_reference
from binfeed.runtime.session_runner import ReferenceRunner, SessionRunner
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.comparison.result import COMPARISON_FOLDER, Comparison
from binfeed.verdict.run import Run
from binfeed.verdict.run_folder import RUN_FOLDER
from binfeed.verdict.tasks.choose import task_named

BATCHES, REFERENCE, DEPLOYED, COMPARISON = "batches", "reference", "deployed", "comparison"
PAGE = "report.html"

_COMMAND = "validate"


@dataclass(frozen=True, kw_only=True)
class ValidateOptions(BenchOptions):
    """bench's options, which are for the port, but for `model_options`, which may be the reference's."""

    reference: str | Model | None
    reference_decoder: str | None
    on_error: Literal["stop", "skip"]
    gates: Gates
    out: Path


def validate(
    source: AnyPath | BatchSet,
    model: AnyModel,
    *,
    reference: AnyModel | None = None,
    **options: Unpack[ValidateKeywords],
) -> ComparisonResult:
    """Judge a port against its reference: verify, preprocess, run both and compare. A FAIL is returned.

    Args:
        source: A batch set, or a dataset to make one from.
        model: The port, in any form that `bench` takes. A PyTorch model alone is exported, and is its own
            reference.
        reference: The model that it was made from, unless its file names that.
    """
    values = read_options(ValidateKeywords, options)
    target, out, port = path_of(source), values["out"], given_model(model, values)
    original = None if reference is None else given_model(reference, {})
    settings = ValidateOptions.of(
        values,
        reference=original,
        reference_decoder=values["reference_decoder"],
        on_error=values["on_error"],
        gates=gates_of(values),
        out=out,
    )
    verifier = Verifier(out)
    require_outside_sets(out, "-o")
    with accepting(values["accept"]), holding(out):
        COMPARISON_FOLDER.of(_COMMAND).withdraw(out / COMPARISON)  # so that a failure leaves no earlier PASS
        withdraw_page(out / PAGE, _COMMAND)
        comparison, next_step = _validate(target, port, settings, verifier)
    before, after = [verifier.summary] if verifier.summary else [], [f"One page: {out / PAGE}"]
    if comparison.verdict == "FAIL" and next_step:
        after.append(next_step)
    summary = comparison_summary(comparison, results=results_summary(comparison.run.record))
    printed, remarks = "\n".join([*before, summary, *after]), "\n".join([*before, *after])
    return comparison_result(comparison, printed, remarks, warnings=before if verifier.skipped else [])


def _validate(
    target: Path, model: str | Model, options: ValidateOptions, verifier: Verifier
) -> tuple[Comparison, str | None]:
    """Give the comparison, and a sentence with the command to try after a FAIL, where any could help."""
    out, remarks = options.out, Remarks()
    skipping = ["--on-error skip"] if options.on_error == "skip" else []
    given = given_set(target, [*options.dataset_flags(), *skipping])
    for name in (*([] if given else [BATCHES]), REFERENCE, DEPLOYED, COMPARISON):
        require_outside(target, out / name, "-o")
    port = find_port(model, options.reference, options.model_options)
    backend = _port_backend(port.model, options, remarks)
    port, reference = pair_with_reference(port, options.reference, options.model_options, remarks)
    original = reference.model
    if port.model.recipe and not given:
        original = original.for_input(port.model.recipe.dtype)
    data = given or open_dataset(target, options.source_options, original, options.model_options)

    options, of_reference = _with_decoders(options, port.model, original)

    # Whatever either side would refuse is refused before any sample is read.
    deployed = SessionRunner(
        port.model, target, replace(options.for_model(port.model), backend=backend.name), remarks
    )
    baseline = ReferenceRunner(original, target, deployed, needs_speed=options.gates.max_slowdown is not None)
    tensors = data if isinstance(data, BatchSet) else data.recipe
    baseline.check(tensors)
    deployed.rehearse(tensors)
    baseline.model.check_weights()
    for name in (REFERENCE, DEPLOYED):
        with drafting(RUN_FOLDER.of(_COMMAND), out / name):
            pass

    batch_set = _checked_set(data, options, verifier)
    # The port goes first: it is the one that may fail, and the reference is the slower.
    jobs = [
        _job(deployed, port, batch_set, tensors, out / DEPLOYED, options),
        _job(baseline, reference, batch_set, tensors, out / REFERENCE, of_reference),
    ]
    if original.name != port.model.name or original.is_live:
        jobs[1] = replace(jobs[1], decoder_flag="--reference-decoder")
    layers = compare_layers_command(
        original,
        port.model,
        batch_set,
        precision=options.backend_options.precision,
        options=reference.options,
        keep_float=options.backend_options.keep_float,
        allow_mismatch=options.allow_mismatch,
    )
    note(f"Running {port.model.name} with {backend.name}.")
    try:
        run, _ = evaluate(batch_set, options.task, jobs)
    except Float16OverflowError as error:
        if layers:
            error.args = (f"{error}\nTo see every layer: {layers}",)
        raise
    except UnusableSamplesError:
        verifier.check()  # which lists them all
        raise
    if run.conflicting_samples:
        verifier.check()  # which refuses copies of a file under two labels

    runs = out / REFERENCE, out / DEPLOYED
    comparison = compare_runs(
        *runs, options.gates, out=out / COMPARISON, made_by=_COMMAND, page=out / PAGE, batch_set=batch_set
    )
    if options.backend_options.calibration and batch_set.is_stored and not run.calibrated_samples:
        return comparison, f"To mend it: {_quantize_command(port, options, run)}"
    if options.backend_options.inputs or any(row.cautions for row in comparison.rows if run.decoding):
        return comparison, None  # compare-layers feeds one input, and a cause that is named needs no search
    return comparison, layers and f"To find the layers behind it: {layers}"


def _with_decoders(
    options: ValidateOptions, port: Model, reference: Model
) -> tuple[ValidateOptions, ValidateOptions]:
    """Give the port's options and the reference's. A side that has no decoder takes the other's."""
    named, of_reference = options.decoding.decoder, options.reference_decoder
    may_decode = options.task is None or task_named(options.task).decodes
    if of_reference is None and reference.decoder in (None, port.decoder):
        of_reference = named or (None if reference.decoder or not may_decode else port.decoder)
    if named is None and port.decoder is None:
        named = of_reference or (reference.decoder if may_decode else None)
    ours, theirs = (replace(options.decoding, decoder=each) for each in (named, of_reference))
    return replace(options, decoding=ours), replace(options, decoding=theirs)


def _port_backend(model: Model, options: BenchOptions, remarks: Remarks) -> Backend:
    """Choose as bench would, but an original's own backend only by name or by need. Nothing is built."""
    own = model.reference.backend if model.is_original and model.reference else None
    candidates = backends_to_try(model, options.backend, options.device, options.backend_options)
    if options.backend == AUTO:
        candidates = [each for each in candidates if each[0].name != own] or candidates
    backend, passed_over = first_usable(candidates, options.backend_options)
    if backend.name == own:
        remarks.note(f"The reference runs in {backend.title} too, so the verdict says nothing of an export.")
    elif options.backend == AUTO:
        note(" ".join([f"The deployed backend is {backend.name}.", "\n".join(passed_over)]).rstrip())
    return backend


def _checked_set(data: BatchSet | SetMaker, options: ValidateOptions, verifier: Verifier) -> BatchSet:
    """Give the set to run, once its samples are verified, unless reading it will do that."""
    if isinstance(data, BatchSet):
        verifier.watch(open_source(data.path, only_checking=True), on_error=None)
        verifier.check()
        return data
    require_not_replaced(options, options.out / BATCHES)
    verifier.watch(data.source, options.on_error)
    if not options.stream or options.on_error == "skip":  # what is to be skipped must be known before
        verifier.check()
    elif not options.subset:
        withdraw_list(options.out / BROKEN_FILES, data.source.dataset)
    writing = WriteOptions(
        on_error=options.on_error, exclude=verifier.skipped, subset=options.subset, made_by=_COMMAND
    )
    return data.stream(writing) if options.stream else data.preprocess(options.out / BATCHES, writing)


def _job(
    runner: SessionRunner,
    side: Side,
    batch_set: BatchSet,
    recipe: object,
    folder: Path,
    options: ValidateOptions,
) -> Job:
    """Describe one side's run, which bench would repeat on the set, or else by streaming it again."""
    own = replace(options, model_options=side.options)
    if batch_set.is_stored:
        own = replace(own, source_options=NO_OPTIONS, subset=None)
    elif isinstance(recipe, ImageRecipe) and recipe != side.model.recipe:
        own = replace(
            own, model_options=replace(side.options, recipe=recipe.name, recipe_changes=recipe.changes)
        )
    job = bench_job(runner, batch_set.path, own, folder, _COMMAND)
    return replace(
        job, has_class_map=options.source_options.has_class_map, keeps_outputs=options.gates.need_raw_outputs
    )


def _quantize_command(port: Side, options: ValidateOptions, run: Run) -> str:
    """Write the command that keeps the fewest layers in float with which an INT8 port should pass."""
    flags = given_flags(options.backend_options)
    words: list[str | Path] = ["binfeed", "quantize", port.model.name, *port.options.flags()]
    words += [*flags["calibration"], *flags.get("keep_float", []), *flags.get("output_name", [])]
    words += ["--target", "tensorrt" if run.device.startswith("cuda") else "cpu"]
    words += ["--batches", Path(run.batch_set.path), *flag_words(options.gates)]
    words += flag_words(options.decoding)
    words += ["--allow-mismatch"] if options.allow_mismatch else []
    return shell_command([*words, *accept_flags(), "-o", options.out / "int8.onnx"])
