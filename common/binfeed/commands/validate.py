"""validate: a dataset and a model to a verdict, by verify, preprocess, two runs and compare."""

from collections.abc import Callable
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
from binfeed.commands.verify_dataset import Report, verify
from binfeed.commands.verify_summary import verify_summary
from binfeed.core.doubts import accept_flags, accepting
from binfeed.core.errors import BinfeedError, UnusableSamplesError
from binfeed.core.flags import flag_words, given_flags
from binfeed.core.locks import holding
from binfeed.core.options import read_options
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks, note
from binfeed.core.publishing import drafting
from binfeed.core.text import counted, shell_command
from binfeed.data.sources.options import NO_OPTIONS
from binfeed.data.sources.source import Source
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

BATCHES, REFERENCE, DEPLOYED, COMPARISON = "batches", "reference", "deployed", "comparison"
PAGE = "report.html"

_COMMAND = "validate"


@dataclass(frozen=True)
class ValidateOptions:
    """`bench` is for the deployed model, but its `model_options` are the reference's too."""

    bench: BenchOptions
    reference: str | Model | None
    on_error: Literal["stop", "skip"]
    gates: Gates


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
    asked = ValidateOptions(BenchOptions.of(values), original, values["on_error"], gates_of(values))
    reports: list[Report] = []
    require_outside_sets(out, "-o")
    with accepting(values["accept"]), holding(out):
        COMPARISON_FOLDER.of(_COMMAND).withdraw(out / COMPARISON)  # so that a failure leaves no earlier PASS
        withdraw_page(out / PAGE, _COMMAND)
        try:
            comparison, next_step = _validate(target, port, out, asked, reports.append)
        except BinfeedError as error:
            faults = [verify_summary(report) for report in reports if not report.ok]
            error.args = ("\n".join([*faults, str(error)]),) if faults else error.args
            raise
    before, after = list(map(verify_summary, reports)), [f"One page: {out / PAGE}"]
    if comparison.verdict == "FAIL" and next_step:
        after.append(next_step)
    summary = comparison_summary(comparison, results=results_summary(comparison.run.record))
    faults = [verify_summary(report) for report in reports if not report.ok]
    return comparison_result(
        comparison, "\n".join([*before, summary, *after]), "\n".join([*before, *after]), faults
    )


def _validate(
    target: Path, model: str | Model, out: Path, options: ValidateOptions, show: Callable[[Report], None]
) -> tuple[Comparison, str | None]:
    """Give the comparison, and a sentence with the command to try after a FAIL, where any could help."""
    remarks, asked, skip = Remarks(), options.bench, options.on_error == "skip"
    batch_set = given_set(target, [*asked.dataset_flags(), *(["--on-error skip"] if skip else [])])
    for name in (*([] if batch_set else [BATCHES]), REFERENCE, DEPLOYED, COMPARISON):
        require_outside(target, out / name, "-o")
    port = find_port(model, options.reference, asked.model_options)
    backend = _port_backend(port.model, asked, remarks)
    port, reference = pair_with_reference(port, options.reference, asked.model_options, remarks)
    original = reference.model.for_input(port.model.recipe.dtype) if port.model.recipe else reference.model
    data = batch_set or open_dataset(target, asked.source_options, original, asked.model_options)
    if batch_set:
        original = reference.model.for_input(str(batch_set.dtype), batch_set.sample_shape)

    deployed = SessionRunner(port.model, target, replace(asked, backend=backend.name), remarks)
    baseline = ReferenceRunner(original, target, deployed, needs_speed=options.gates.max_slowdown is not None)
    tensors = data if isinstance(data, BatchSet) else data.recipe
    baseline.check(tensors)
    deployed.rehearse(tensors)
    original.check_weights()
    for name in (REFERENCE, DEPLOYED):
        with drafting(RUN_FOLDER.of(_COMMAND), out / name):
            pass

    if isinstance(data, BatchSet):
        verifier = _Verifier(open_source(target, only_checking=True), out, show, on_error=None)
        verifier.broken_samples()
    else:
        verifier = _Verifier(data.source, out, show, options.on_error)
        data = _make_set(data, out, options, verifier)
    # The port goes first: it is the one that may fail, and the reference is the slower.
    jobs = [
        _job(deployed, port, data, tensors, out / DEPLOYED, asked),
        _job(baseline, reference, data, tensors, out / REFERENCE, asked),
    ]
    layers = compare_layers_command(
        original,
        port.model,
        data,
        precision=asked.backend_options.precision,
        options=reference.options,
        keep_float=asked.backend_options.keep_float,
        allow_mismatch=asked.allow_mismatch,
    )
    note(f"Running {port.model.name} with {backend.name}.")
    try:
        run, _ = evaluate(data, asked.task, jobs)
    except Float16OverflowError as error:
        if layers:
            error.args = (f"{error}\nTo see every layer: {layers}",)
        raise
    except UnusableSamplesError:
        verifier.broken_samples()  # which lists them all
        raise
    if run.conflicting_samples:
        verifier.broken_samples()  # which refuses copies of a file under two labels

    runs, page = (out / REFERENCE, out / DEPLOYED), out / PAGE
    comparison = compare_runs(
        *runs, options.gates, out=out / COMPARISON, made_by=_COMMAND, page=page, batch_set=data
    )
    next_step = layers and f"To find the layers behind it: {layers}"
    figure = comparison.worst.figure
    if asked.backend_options.calibration and figure and data.is_stored and not run.calibrated_samples:
        next_step = f"To mend its {figure.kind.title}: {_quantize_command(port, options, run, out)}"
    return comparison, next_step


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


class _Verifier:
    """Checks every sample of a source, at most once. `on_error` is None where none can be left out."""

    def __init__(
        self, source: Source, out: Path, show: Callable[[Report], None], on_error: str | None
    ) -> None:
        self._source, self._out, self._show, self._on_error = source, out, show, on_error
        self._broken: set[str] | None = None

    def broken_samples(self) -> set[str]:
        """Give those that are to be skipped. Any others are refused."""
        if self._broken is not None:
            return self._broken
        report = verify(self._source, out_path=self._out / BROKEN_FILES)
        self._show(report if self._on_error is None else replace(report, ways_out=()))
        self._broken = {finding.source for finding in report.broken}
        if report.layout_fault:
            raise BinfeedError(
                f"Nothing was measured, because the layout of {self._source.name} gives no sure labels."
            )
        if self._broken and self._on_error != "skip":
            way_out = " Fix them, or pass --on-error skip to leave them out." if self._on_error else ""
            raise BinfeedError(
                f"Nothing was measured: the data has {counted(len(self._broken), 'broken file')}.{way_out}"
            )
        return self._broken


def _make_set(data: SetMaker, out: Path, options: ValidateOptions, verifier: _Verifier) -> BatchSet:
    asked = options.bench
    require_not_replaced(asked, out / BATCHES)
    writing = WriteOptions(on_error=options.on_error, subset=asked.subset, made_by=_COMMAND)
    if asked.stream and options.on_error == "stop":  # reading it checks each sample
        withdraw_list(out / BROKEN_FILES, data.source.dataset)
    else:
        writing = replace(writing, exclude=verifier.broken_samples())
    return data.stream(writing) if asked.stream else data.preprocess(out / BATCHES, writing)


def _job(
    runner: SessionRunner, side: Side, batch_set: BatchSet, recipe: object, folder: Path, asked: BenchOptions
) -> Job:
    """Describe one side's run, which bench would repeat on the set, or else by streaming it again."""
    options = replace(asked, model_options=side.options)
    if batch_set.is_stored:
        options = replace(options, source_options=NO_OPTIONS, subset=None)
    elif isinstance(recipe, ImageRecipe) and recipe != side.model.recipe:
        steps = replace(side.options, recipe=recipe.name, recipe_changes=recipe.changes)
        options = replace(options, model_options=steps)
    job = bench_job(runner, batch_set.path, options, folder, _COMMAND)
    return replace(job, has_class_map=asked.source_options.has_class_map)


def _quantize_command(port: Side, options: ValidateOptions, run: Run, out: Path) -> str:
    """Write the command that keeps the fewest layers in float with which an INT8 port should pass."""
    flags = given_flags(options.bench.backend_options)
    words: list[str | Path] = ["binfeed", "quantize", port.model.name, *port.options.flags()]
    words += [*flags["calibration"], *flags.get("keep_float", []), *flags.get("output_name", [])]
    words += ["--target", "tensorrt" if run.device.startswith("cuda") else "cpu"]
    words += ["--batches", Path(run.batch_set.path), *flag_words(Gates(max_drop=options.gates.max_drop))]
    words += ["--allow-mismatch"] if options.bench.allow_mismatch else []
    return shell_command([*words, *accept_flags(), "-o", out / "int8.onnx"])
