"""A port and its reference: finding both, their samples, and one verdict. validate and tune share this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from binfeed.batches.copies import has_conflicting_copies
from binfeed.batches.options import WriteOptions
from binfeed.batches.reader import BatchSet
from binfeed.commands.bench import BenchOptions, bench_job, require_not_replaced, runner_for
from binfeed.commands.broken_list import BROKEN_FILES, withdraw_list
from binfeed.commands.compare import compare_runs, judge_runs
from binfeed.commands.evaluate import Stop, evaluate
from binfeed.commands.inputs import SetMaker, given_set, open_dataset
from binfeed.commands.recorder import Job
from binfeed.commands.settings import Values, gates_of
from binfeed.commands.sources import open_source
from binfeed.commands.verifier import Verifier
from binfeed.core.errors import BinfeedError, UnusableSamplesError
from binfeed.core.progress import Remarks
from binfeed.data.sources.options import NO_OPTIONS
from binfeed.data.sources.source import Source
from binfeed.runtime.models.kinds import is_published
from binfeed.runtime.models.model import Model, ModelOptions
from binfeed.runtime.models.reference import Side, pair_with_reference
from binfeed.runtime.session_runner import ReferenceRunner, SessionRunner
from binfeed.runtime.vendors.command_runner import CommandRunner
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.comparison.result import Comparison
from binfeed.verdict.comparison.verdict import may_have_lost_a_class
from binfeed.verdict.run_folder import StoredRun
from binfeed.verdict.tasks.choose import task_named

BATCHES, REFERENCE, DEPLOYED, COMPARISON = "batches", "reference", "deployed", "comparison"
PAGE = "report.html"


@dataclass(frozen=True, kw_only=True)
class ValidateOptions(BenchOptions):
    """bench's options, which are for the port, but for `model_options`, which may be the reference's.

    `order_seed` is None unless the runs may stop early. The port is one of so many `candidates`.
    """

    reference: str | Model | None
    reference_decoder: str | None
    on_error: Literal["stop", "skip"]
    gates: Gates
    out: Path
    made_by: str
    order_seed: int | None
    candidates: int = 1

    @classmethod
    def of(cls, values: Values, **more: Any) -> Self:
        return super().of(
            values,
            reference_decoder=values["reference_decoder"],
            on_error=values["on_error"],
            converts=True,
            gates=gates_of(values),
            out=values["out"],
            order_seed=(values["seed"] or 0) if values["stop_early"] else None,
            **more,
        )


def open_sides(
    target: Path, port: Side, options: ValidateOptions, remarks: Remarks
) -> tuple[Side, Side, BatchSet | SetMaker]:
    """Give the port, its reference, and their set or dataset. No sample is read."""
    skipping = ["--on-error skip"] if options.on_error == "skip" else []
    given = given_set(target, [*options.dataset_flags(), *skipping])
    options = replace(options, model_options=_without_ports_form(port.model, options))
    port, reference = pair_with_reference(port, options.reference, options.model_options, remarks)
    if port.model.recipe and not given:
        reference = reference._replace(model=reference.model.for_input(port.model.recipe.dtype))
    data = given or open_dataset(target, options.source_options, reference.model, options.model_options)
    return port, reference, data


def _without_ports_form(port: Model, options: ValidateOptions) -> ModelOptions:
    """Drop the steps that are for the port alone, which gets its own form anyway."""
    given, named = options.model_options, options.reference
    steps = {"layout", "dtype", "quantisation"} if port.always_converts else set()
    if port.recipe is None and isinstance(named, str) and is_published(named):  # which takes channels first
        steps.add("layout")
    return replace(
        given,
        recipe_changes={step: value for step, value in given.recipe_changes.items() if step not in steps},
    )


def checked_set(data: BatchSet | SetMaker, options: ValidateOptions, verifier: Verifier) -> BatchSet:
    """Give the set to run. Decoding a sample checks it, so the verifier only runs to list what is broken."""
    stops_early = options.order_seed is not None
    if isinstance(data, BatchSet):
        verifier.watch(open_source(data.path, only_checking=True), on_error=None)
        if not stops_early:
            verifier.check()
        return data
    require_not_replaced(options.backend_options.calibration, options.out / BATCHES)
    verifier.watch(data.source, options.on_error)
    is_streamed = options.stream or stops_early
    # What is to be skipped must be known before.
    if options.on_error == "skip" or not (is_streamed or _is_checked_by_decoding(data.source)):
        verifier.check()
    elif not options.subset:
        withdraw_list(options.out / BROKEN_FILES, data.source.dataset)
    writing = WriteOptions(
        on_error=options.on_error, exclude=verifier.skipped, subset=options.subset, made_by=options.made_by
    )
    if is_streamed:
        return data.stream(writing)
    try:
        batch_set = data.preprocess(options.out / BATCHES, writing)
    except UnusableSamplesError:
        verifier.check()
        raise
    if has_conflicting_copies(batch_set):
        verifier.check()
    verifier.found_whole(batch_set.sample_count)
    return batch_set


def _is_checked_by_decoding(source: Source) -> bool:
    """Whether preprocessing finds all that the verifier would, which says more of lists, boxes and masks."""
    try:
        dataset = source.dataset
    except BinfeedError:
        return False
    return not dataset.faults and all(isinstance(each.label, int | None) for each in dataset.records)


class Sides:
    """A port and its reference, with a runner for each. `options.backend` is the port's, by name."""

    def __init__(
        self, target: Path, port: Side, reference: Side, options: ValidateOptions, remarks: Remarks
    ) -> None:
        self._port, self._reference = port, reference
        self.options, self._of_reference = _with_decoders(options, port.model, reference.model)
        self.deployed = runner_for(port.model, target, self.options, options.out / DEPLOYED, remarks)
        needs_speed = options.gates.max_slowdown is not None
        self._baseline = ReferenceRunner(
            reference.model, target, self.deployed, self.deployed.options, needs_speed=needs_speed
        )

    def check(self, data: BatchSet | SetMaker) -> None:
        """Refuse whatever either side would, before any sample is read."""
        tensors = data if isinstance(data, BatchSet) else data.recipe
        self._baseline.check(tensors)
        self.deployed.rehearse(tensors)
        self._baseline.model.check_weights()

    def run_reference(self, batch_set: BatchSet, verifier: Verifier) -> Path:
        """Run the reference alone, for several ports to be judged against, and give its folder."""
        self._evaluate(batch_set, [job := self._reference_job(batch_set)], verifier)
        return job.folder

    def judge(self, batch_set: BatchSet, verifier: Verifier, reference_run: Path | None = None) -> Comparison:
        """Run both and compare them, in `options.out`. A `reference_run` on the same set spares that side."""
        options, out = self.options, self.options.out
        # The port goes first: it is the one that may fail, and the reference is the slower.
        port = _job(self.deployed, self._port, batch_set, out / DEPLOYED, options)
        self._evaluate(
            batch_set, [port] if reference_run else [port, self._reference_job(batch_set)], verifier
        )
        return compare_runs(
            reference_run or out / REFERENCE,
            out / DEPLOYED,
            options.gates,
            out=out / COMPARISON,
            made_by=options.made_by,
            page=out / PAGE,
            batch_set=batch_set,
        )

    def _reference_job(self, batch_set: BatchSet) -> Job:
        original, folder = self._reference.model, self.options.out / REFERENCE
        job = _job(self._baseline, self._reference, batch_set, folder, self._of_reference)
        is_another = original.name != self._port.model.name or original.is_live
        return replace(job, decoder_flag="--reference-decoder") if is_another else job

    def _evaluate(self, batch_set: BatchSet, jobs: Sequence[Job], verifier: Verifier) -> None:
        try:
            run, *_ = evaluate(batch_set, self.options.task, jobs, self._stop(batch_set))
        except UnusableSamplesError:
            verifier.check()  # which lists them all
            raise
        if run.conflicting_samples:
            verifier.check()  # which refuses copies of a file under two labels

    def _stop(self, batch_set: BatchSet) -> Stop | None:
        if (seed := self.options.order_seed) is None:
            return None
        untimed = replace(self.options.gates, max_slowdown=None, max_latency_ms=None)

        def is_certain(runs: Sequence[StoredRun]) -> bool:
            port, reference = runs
            comparison, *_ = judge_runs(reference, port, untimed, batch_set)
            if comparison.verdict != "PASS":
                return comparison.verdict == "FAIL"
            stats = next(iter(port.stats.values()), {})
            is_unseen = task_named(comparison.task).lacks_a_class(port.samples, stats, batch_set.targets)
            return not (is_unseen or may_have_lost_a_class(comparison))

        return Stop(seed, is_certain)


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
    return replace(options, decoding=ours), replace(options, decoding=theirs, command=None)


def _job(
    runner: SessionRunner | CommandRunner,
    side: Side,
    batch_set: BatchSet,
    folder: Path,
    options: ValidateOptions,
) -> Job:
    """Describe one side's run, which bench would repeat on the set, or else by streaming it again."""
    own = replace(options, model_options=side.options, stream=not batch_set.is_stored)
    if batch_set.is_stored:
        own = replace(own, source_options=NO_OPTIONS, subset=None)
    elif (recipe := batch_set.image_recipe) and recipe != side.model.recipe:
        own = replace(
            own, model_options=replace(side.options, recipe=recipe.name, recipe_changes=recipe.changes)
        )
    return replace(
        bench_job(runner, batch_set.path, own, folder, options.made_by),
        has_class_map=options.source_options.has_class_map,
        keeps_outputs=options.gates.need_raw_outputs,
        candidates=options.candidates,
    )
