"""bench: a batch set or an image folder, and a model, to a run."""

import shlex
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version

from binfeed.backends.choose import open_backend
from binfeed.backends.session import BackendInfo
from binfeed.batches.reader import BatchSet
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks
from binfeed.evaluate.compatibility import (
    check_fit,
    choose_batch_sizes,
    require_memory,
    require_paired_pixels,
    require_tensor,
)
from binfeed.evaluate.measure import Bench, plan_scoring, skipped_note
from binfeed.evaluate.run import ModelInfo, Run, machine_facts, set_facts
from binfeed.evaluate.run_folder import drafting_run
from binfeed.evaluate.views import Feed, SingleViews, feed_for, is_video_set
from binfeed.models.model import Model
from binfeed.models.onnx import read_onnx_file
from binfeed.tasks.bench_inputs import (
    FOLDER_BATCH_SIZE,
    BenchOptions,
    choose_model,
    folder_recipe,
    open_set,
    preprocess_folder,
    require_own_labels,
    run_folder,
)


@dataclass(frozen=True)
class Benched:
    run: Run
    folder: Path


def bench(source: Path, options: BenchOptions, remarks: Remarks | None = None) -> Benched:
    """Refuses what it can before the slow steps: export, preprocessing, and the model's calls.

    `remarks` are those made so far that belong in the run's report.
    """
    remarks = remarks or Remarks()
    batch_set = open_set(source)
    require_own_labels(batch_set, options.labelling, options.subset)
    model = choose_model(batch_set, options, remarks)
    if batch_set is None:
        folder_recipe(source, model)
        require_outside(source, options.work_dir, "--work-dir")
    elif model.file is None:  # its input is known without exporting it
        model = model.for_input(batch_set.dtype.name)
        check_fit(batch_set, model, model.input, allow_mismatch=options.allow_mismatch)
    else:
        require_paired_pixels(source, batch_set, model)
    folder = run_folder(source, model, options)
    sample_shape, default_size = _batches_for(stated_input(model), source, batch_set, model)
    planned = replace(
        options.backend_options,
        batch_sizes=options.batch_sizes or (default_size,),
        row_per_view=batch_set is not None and is_video_set(batch_set),
    )
    with ExitStack() as stack:
        draft = stack.enter_context(drafting_run(folder))
        backend = stack.enter_context(
            open_backend(
                model,
                backend=options.backend,
                device=options.device,
                options=planned,
                sample_shape=sample_shape,
            )
        )
        require_tensor(
            source, folder_recipe(source, model) if batch_set is None else batch_set, model, backend.input
        )
        sample_shape, default_size = _batches_for(backend.input.shape, source, batch_set, model)
        batch_sizes = choose_batch_sizes(options.batch_sizes, default_size, model, backend, sample_shape)
        if batch_set is None:
            batch_set = preprocess_folder(source, folder_recipe(source, model), options)
        fit = check_fit(batch_set, model, backend.input, allow_mismatch=options.allow_mismatch)
        feed = feed_for(batch_set, backend.input.shape)
        require_memory(feed, max(batch_sizes))
        for line in (*fit.notes, *_views_note(feed), *skipped_note(batch_set)):
            remarks.note(line)
        scoring = plan_scoring(backend, batch_set, feed, model, remarks, largest_batch=max(batch_sizes))
        results = Bench(backend, batch_set, feed, scoring, draft, remarks).measure(
            batch_sizes, options.time_budget_s
        )
        info = backend.info
        run = Run(
            model=ModelInfo(name=model.name, sha256=model.sha256, untrained=model.untrained),
            backend=info.name,
            device=info.device,
            device_name=info.device_name,
            precision=info.precision,
            versions={"binfeed": version("binfeed"), "python": python_version(), **info.versions},
            batch_set=set_facts(batch_set),
            command=_command(source, model, info, batch_sizes, options),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            results=results,
            no_accuracy_reason=scoring.no_accuracy_reason,
            label_offset=scoring.label_offset,
            mismatches=fit.mismatches,
            notes=remarks.notes,
            warnings=remarks.warnings,
            machine=machine_facts(),
        )
        draft.publish(run, batch_set.sources, batch_set.labels)
    return Benched(run, folder)


def stated_input(model: Model) -> tuple[int | None, ...]:
    """As far as it is known before a backend opens the model."""
    if model.onnx_file:
        return next(iter(read_onnx_file(model.onnx_file).inputs.values()), ())
    return () if model.file else (None, *model.sample_shape)


def _batches_for(
    input_shape: tuple[int | None, ...], source: Path, batch_set: BatchSet | None, model: Model
) -> tuple[tuple[int, ...], int]:
    """The shape of a row of the model's batches, and their default size."""
    if batch_set is None:
        return folder_recipe(source, model).sample_shape, FOLDER_BATCH_SIZE
    feed = feed_for(batch_set, input_shape)
    return feed.sample_shape, feed.batch_size


def _views_note(feed: Feed) -> list[str]:
    if not isinstance(feed, SingleViews):
        return []
    return [
        f"The model takes single views, so a batch size counts views ({feed.views:,} a video), "
        "and samples/s counts videos."
    ]


def _command(
    source: Path, model: Model, info: BackendInfo, batch_sizes: list[int], options: BenchOptions
) -> str:
    """The command that repeats the run, with every choice that was left to bench spelt out."""
    words = ["binfeed", "bench", str(source), "--model", model.name, *options.folder_flags()]
    if options.cfg_options:
        words += ["--cfg-options", *options.cfg_options]
    if options.checkpoint:
        words += ["--checkpoint", str(options.checkpoint)]
    if model.untrained and model.file is None:
        words.append("--untrained")
    words += [
        "--backend",
        info.name,
        "--device",
        info.device,
        "--batch-size",
        ",".join(map(str, batch_sizes)),
    ]
    words += [word for flag in options.backend_options.flags().values() for word in flag]
    words += ["--time-budget", f"{options.time_budget_s:g}"]
    if options.allow_mismatch:
        words.append("--allow-mismatch")
    return shlex.join(words)
