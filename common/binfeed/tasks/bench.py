"""bench: a batch set or a dataset, and a model, to a run."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from binfeed.backends.choose import AUTO, open_session
from binfeed.backends.session import DEFAULT_OPTIONS, BackendInfo, BackendOptions, Session
from binfeed.batches.options import WriteOptions
from binfeed.batches.reader import BatchSet, open_batches
from binfeed.batches.subset import Subset
from binfeed.core.doubts import accept_flags
from binfeed.core.errors import BinfeedError
from binfeed.core.flags import flag_words
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks
from binfeed.core.publishing import Draft, drafting
from binfeed.core.text import shell_command
from binfeed.evaluate.compatibility import check_fit, require_tensor
from binfeed.evaluate.loadgen import LoadOptions, measure_under_load
from binfeed.evaluate.measure import measure
from binfeed.evaluate.metrics.task import Scoring
from binfeed.evaluate.run import ModelInfo, Result, Run, machine_info, now, set_info, software_versions
from binfeed.evaluate.run_folder import REPORT, RUN_FOLDER, load_record
from binfeed.evaluate.steps import WAIT_FOR_OTHERS, Steps, finished
from binfeed.evaluate.views import feed_for, is_video_set
from binfeed.models.calibration_samples import fingerprints, shared_samples
from binfeed.models.model import Model, ModelOptions, TensorSpec
from binfeed.recipes.catalog import TIMM_PREFIX, named_for_its_steps
from binfeed.recipes.recipe import ImageRecipe
from binfeed.reports.publish import publish_run
from binfeed.sources.options import NO_OPTIONS, SourceOptions
from binfeed.tasks.inputs import Unprocessed, choose_model, given_set, unprocessed

_LONGEST_NAME_PART = 48


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """How to run and measure a model, and which of a dataset's samples to take."""

    model_options: ModelOptions = field(default_factory=ModelOptions)
    task: str | None = None
    backend: str = AUTO
    device: str | None = None
    backend_options: BackendOptions = DEFAULT_OPTIONS
    batch_sizes: tuple[int, ...] = ()
    time_budget_s: float
    allow_mismatch: bool = False
    source_options: SourceOptions = NO_OPTIONS
    subset: Subset | None = None
    stream: bool = False
    load: LoadOptions = field(default_factory=LoadOptions)
    figure: bool = True  # drawing takes longer than a small trial run
    made_by: str = "bench"
    has_class_map: bool = False  # whether the set is made with one, which comes before the model's own names

    def dataset_flags(self) -> list[str]:
        """Give the words that say how to read a dataset."""
        subset = self.subset.flags() if self.subset else []
        return [*self.source_options.flags(), *subset, *(["--stream"] if self.stream else [])]


@dataclass(frozen=True)
class Benched:
    run: Run
    folder: Path


@dataclass(frozen=True)
class PendingSet:
    """A set that `make` writes once the model is known to run. It will have `recipe` and `batch_size`."""

    recipe: ImageRecipe
    batch_size: int
    make: Callable[[], BatchSet]


def bench(
    target: Path, model_name: str | Model | None, options: BenchOptions, *, out: Path | None, work_dir: Path
) -> Benched:
    """Measure a model on the set or dataset at `target`. A dataset's batches go under `work_dir`."""
    remarks, options = Remarks(), replace(options, has_class_map=options.source_options.has_class_map)
    batch_set = given_set(target, options.dataset_flags())
    model = choose_model(model_name, options.model_options, batch_set)
    data = batch_set or unprocessed(target, options.source_options, model, options.model_options)
    if batch_set is None and not options.stream:
        require_outside(target, work_dir, "--work-dir")
    folder = out or _default_folder(work_dir / "runs", target, model, options)
    require_outside(target, folder, "-o" if out else "--work-dir")
    samples = _own_set(data, model, options, work_dir / "batches") if isinstance(data, Unprocessed) else data
    return Benched(run_model(model, target, samples, folder, options, remarks), folder)


def run_model(
    model: Model,
    target: Path,
    samples: BatchSet | PendingSet,
    folder: Path,
    options: BenchOptions,
    remarks: Remarks,
) -> Run:
    """Write the run `folder`, refusing what it can before it exports, preprocesses or measures."""
    return finished(running(model, target, samples, folder, options, remarks))


def running(
    model: Model,
    target: Path,
    samples: BatchSet | PendingSet,
    folder: Path,
    options: BenchOptions,
    remarks: Remarks,
    tell_sizes: Callable[[list[int]], None] = lambda _sizes: None,
) -> Steps[Run]:
    """`run_model` in steps. `tell_sizes` gets the batch sizes before the first."""
    made = samples if isinstance(samples, BatchSet) else samples.recipe
    model = model.for_input(str(made.dtype), made.sample_shape)
    if model.input and isinstance(samples, BatchSet):
        check_fit(samples, model, model.input, allow_mismatch=options.allow_mismatch)
    elif model.input:
        require_tensor(target, made, model, model.input)
    calibrated_on = calibration_samples(model, options)
    sample_shape, default_size = _rows_for(model.input, samples, options.load)
    planned = replace(
        options.backend_options,
        batch_sizes=options.batch_sizes or (default_size,),
        sample_shape=sample_shape,
        row_per_view=isinstance(samples, BatchSet) and is_video_set(samples),
    )
    with (
        drafting(RUN_FOLDER.of(options.made_by), folder) as draft,
        open_session(model, backend=options.backend, device=options.device, options=planned) as session,
    ):
        require_tensor(target, made, model, session.input)
        sample_shape, default_size = _rows_for(session.input, samples, options.load)
        batch_sizes = session.batch_sizes(options.batch_sizes, default_size, sample_shape)
        tell_sizes(batch_sizes)
        batch_set = samples if isinstance(samples, BatchSet) else samples.make()
        fit = check_fit(batch_set, model, session.input, allow_mismatch=options.allow_mismatch)
        for line in fit.notes:
            remarks.note(line)
        scoring = Scoring(
            batch_set,
            model.untrained,
            remarks,
            task=options.task,
            model_task=model.task,
            model_classes=() if options.has_class_map else model.class_names,
            calibrated_on=shared_samples(calibrated_on, batch_set),
        )
        measured = yield from measure(session, model, scoring, batch_sizes, options.time_budget_s, draft)
        results = [
            _under_load(each, session, batch_set, options, draft, remarks) for each in measured.results
        ]
        yield WAIT_FOR_OTHERS
        info = session.info
        run = Run(
            model=ModelInfo(
                name=model.name,
                sha256=model.sha256 or None,
                untrained=model.untrained,
                bytes=session.model_bytes,
            ),
            backend=info.name,
            device=info.device,
            device_name=info.device_name,
            precision=info.precision,
            versions=software_versions() | dict(info.versions),
            batch_set=set_info(batch_set),
            command=_command(target, model, info, batch_sizes, options),
            created=now(),
            results=results,
            mismatches=fit.mismatches,
            machine=machine_info(),
            time_budget_s=options.time_budget_s,
            inputs_key=_inputs_key(target, model, options),
            caveats=[*model.caveats, *measured.caveats],
            conflicting_samples=measured.conflicting_samples,
            unstored_outputs=measured.unstored_outputs,
            emulated=info.emulated,
        )
        run = measured.scorer.finish(run, measured.first_copy)
        labels = measured.scorer.labels
        publish_run(draft, run, batch_set.sources, labels, measured.first_copy, figure=options.figure)
    return run


def _under_load(
    result: Result,
    session: Session,
    batch_set: BatchSet,
    options: BenchOptions,
    draft: Draft,
    remarks: Remarks,
) -> Result:
    """Add LoadGen's figures to a result, if a scenario was asked for."""
    if not (options.load.scenario and result.throughput):
        return result
    size = result.batch_size
    found = measure_under_load(
        session, batch_set, size, result.throughput, options.load, options.time_budget_s, draft
    )
    if found.fault:
        remarks.warn(f"LoadGen's result at batch size {size} is INVALID: {found.fault}")
    return replace(result, under_load=found)


def calibration_samples(model: Model, options: BenchOptions) -> list[str]:
    """Give the fingerprints of the samples that calibrate the model. A --calibration set must fit it."""
    if (path := options.backend_options.calibration) is None:
        return list(model.calibrated_on)
    calibration = open_batches(path)
    if model.input:
        check_fit(calibration, model, model.input, allow_mismatch=options.allow_mismatch)
    return fingerprints(calibration)


def require_not_replaced(options: BenchOptions, own_set: Path) -> None:
    """Refuse a --calibration set that lies where the command is about to write its own."""
    calibration = options.backend_options.calibration
    if calibration and os.path.realpath(calibration) == os.path.realpath(own_set):
        raise BinfeedError(
            f"{calibration} is where this command puts the samples that it measures, so it cannot be "
            "--calibration too. Preprocess other samples into a folder of their own."
        )


def _rows_for(
    takes: TensorSpec | None, samples: BatchSet | PendingSet, load: LoadOptions
) -> tuple[tuple[int, ...], int]:
    """Give the shape of a row of the model's batches, and their default size, which a scenario may set."""
    if isinstance(samples, PendingSet):
        return samples.recipe.sample_shape, load.samples_a_query or samples.batch_size
    feed = feed_for(samples, takes.shape if takes else ())
    rows_a_sample = feed.sample_count // samples.sample_count
    return feed.sample_shape, (load.samples_a_query or 0) * rows_a_sample or feed.batch_size


def _own_set(data: Unprocessed, model: Model, options: BenchOptions, parent: Path) -> BatchSet | PendingSet:
    """Preprocess a dataset under `parent`, or stream it: later, if its recipe tells the tensors' shape."""
    recipe = data.recipe
    name = _folder_name(
        data.source.path.resolve().name,
        _subset_name(options.subset),
        named_for_its_steps(recipe).name.removeprefix(TIMM_PREFIX) if recipe else model.short_name,
        "uint8" if recipe and recipe.dtype == "uint8" else None,
        f"changed-{_short_hash([recipe.name, *recipe.change_flags])}" if recipe and recipe.changed else None,
    )

    def make() -> BatchSet:
        if options.stream:
            return data.stream(WriteOptions(subset=options.subset))
        way_out = "run that, then bench the set that it writes."
        require_not_replaced(options, parent / name)
        writing = WriteOptions(subset=options.subset, made_by=options.made_by)
        return data.preprocess(parent / name, writing, way_out=way_out)

    return PendingSet(recipe, data.source.default_batch_size, make) if recipe else make()


def _default_folder(parent: Path, target: Path, model: Model, options: BenchOptions) -> Path:
    """Name a run after what was asked for, so that runs to be compared lie side by side."""
    checkpoint, choices = options.model_options.checkpoint, options.backend_options
    name = _folder_name(
        target.resolve().name,
        _subset_name(options.subset),
        model.short_name,
        checkpoint.stem if checkpoint else None,
        "untrained" if model.untrained else None,
        None if options.backend == AUTO else options.backend,
        options.device,
        choices.precision,
        f"keep{len(choices.keep_float)}" if choices.keep_float else None,
        None if choices.tf32 else "no-tf32",
        None if choices.dla_core is None else f"dla{choices.dla_core}",
        choices.output_name,
        options.load.scenario,
    )
    key = _inputs_key(target, model, options)
    with suppress(BinfeedError):
        # fp32/model.onnx and int8/model.onnx have one name, and neither run is to replace the other.
        if load_record(parent / name / REPORT, "").get("inputs_key") not in (None, key):
            return parent / f"{name}-{key}"
    return parent / name


def _inputs_key(target: Path, model: Model, options: BenchOptions) -> str:
    """Hash where the data, the model and its weights lie, and the options that change what they mean."""
    if model.is_live:  # two objects of one name may differ in any way, so neither run replaces the other
        return os.urandom(4).hex()
    file = model.name if os.path.exists(model.name) else model.name.rpartition(":")[0]  # as in net.py:Net
    checkpoint, calibration = options.model_options.checkpoint, options.backend_options.calibration
    paths = target, checkpoint, file if os.path.exists(file) else None, calibration
    others = replace(options.model_options, checkpoint=None, cfg_options=(), untrained=False).flags()
    words = [*(os.path.abspath(path) for path in paths if path), *options.model_options.cfg_options, *others]
    read_as = replace(options, stream=False).dataset_flags()  # streamed or not, it is the same run
    return _short_hash([*words, *sorted(options.backend_options.keep_float), *read_as])


def _short_hash(words: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:8]


def _subset_name(subset: Subset | None) -> str | None:
    """Give `limit100-seed0`, so that a subset's batches and run never replace the whole dataset's."""
    return "".join(subset.flags()).replace("--", "-") if subset else None


def _folder_name(*parts: str | None) -> str:
    plain = (re.sub(r"[^\w.-]+", "_", part).strip(".-") for part in parts if part)
    return "-".join(part.encode()[:_LONGEST_NAME_PART].decode(errors="ignore") for part in plain if part)


def _command(target: Path, model: Model, info: BackendInfo, sizes: list[int], options: BenchOptions) -> str:
    """Write the command that repeats the run, with every choice that was left to bench spelt out."""
    untrained = model.untrained and "torch" in model.forms  # a file says so itself
    words: list[str | Path] = [
        *("binfeed", "bench", target, "--model", model.name),
        *options.dataset_flags(),
        *replace(options.model_options, untrained=untrained).flags(),
        *("--backend", info.name, "--device", info.device, "--batch-size", ",".join(map(str, sizes))),
        *(["--task", options.task] if options.task else []),
        *flag_words(options.backend_options),
        *flag_words(options.load),
        *accept_flags(),
        *("--time-budget", f"{options.time_budget_s:g}"),
    ]
    command = shell_command([*words, "--allow-mismatch"] if options.allow_mismatch else words)
    return (
        f"# From Python, with the object {model.name} as the model: {command}" if model.is_live else command
    )
