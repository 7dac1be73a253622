"""score: the files that another tool wrote for a batch set, to a run."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from binfeed.backends.timing import summarise
from binfeed.batches.reader import BatchSet, finished_manifest
from binfeed.core.doubts import accept_flags, gathering_caveats
from binfeed.core.errors import BinfeedError
from binfeed.core.files import files_sha256
from binfeed.core.flags import flag_words, option
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks
from binfeed.core.publishing import drafting
from binfeed.core.text import shell_command
from binfeed.evaluate.copies import find_copies
from binfeed.evaluate.metrics.task import Scoring
from binfeed.evaluate.run import ModelInfo, Result, Run, machine_info, now, set_info, software_versions
from binfeed.evaluate.run_folder import RUN_FOLDER, outputs_name
from binfeed.evaluate.scoring import RunScorer
from binfeed.models.calibration_samples import shared_samples
from binfeed.models.kinds import find_model, is_converted
from binfeed.models.model import Model
from binfeed.reports.publish import publish_run
from binfeed.vendors.gather import gather_outputs
from binfeed.vendors.matching import ReadOptions, find_outputs


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(ReadOptions):
    """`device` and `precision` are only for the report, as is a `model` that binfeed cannot read."""

    task: str | None = option("--task", None)
    model: str | None = option("--model", None)
    device: str | None = option("--device", None)
    precision: str | None = option("--precision", None)


def score(outputs: Path, batches: Path, out: Path, options: ScoreOptions) -> Run:
    manifest = finished_manifest(batches)
    batch_set = BatchSet(batches, manifest)  # unchecked: its batch files may be gone
    require_outside(batches, out, "-o")
    if Path(os.path.realpath(outputs)).is_relative_to(os.path.realpath(out)):
        raise BinfeedError(f"{outputs} lies in {out}, which this run would replace. Give -o another folder.")
    remarks = Remarks()
    with gathering_caveats() as of_matching:
        found = find_outputs(outputs, batch_set, manifest.contents, options, remarks)
    timings = found.timings(remarks)
    result = Result(
        batch_size=timings.batch_size if timings else found.batch_size,
        samples=batch_set.sample_count,
        throughput=timings.throughput if timings else None,
        latency_ms=summarise(timings.call_ms / 1000) if timings else None,
    )
    input_files = [file.name for file in manifest.contents.files]
    sha256, model = _described(options.model)
    scoring = Scoring(batch_set, False, remarks, input_files, options.task)
    if model:
        shared = shared_samples(model.calibrated_on, batch_set)
        scoring = replace(
            scoring, model_task=model.task, model_classes=model.class_names, calibrated_on=shared
        )
    if options.output_name:
        scoring = scoring.of_another_output()
    with drafting(RUN_FOLDER.of("score"), out) as draft:
        with gathering_caveats() as of_reading:
            stored = gather_outputs(
                found, scoring, lambda place: draft.file(outputs_name(result.batch_size, place))
            )
        scorer = RunScorer({name: array[0] for name, array in stored.items()}, scoring)
        scorer.add(result.batch_size, list(stored.values()))
        first_copy = find_copies(batch_set)
        # The folder that was read, since the tool's later runs will add time-stamped ones.
        words: list[str | Path] = ["binfeed", "score", found.source, "--batches", batches, "-o", out]
        run = Run(
            model=ModelInfo(name=options.model or "unnamed model", sha256=sha256, untrained=False),
            backend=found.format.tool,
            device=options.device or "an unnamed device",
            device_name="",
            precision=options.precision or "unknown precision",
            versions=software_versions(),
            batch_set=set_info(batch_set),
            command=shell_command([*words, *flag_words(options), *accept_flags()]),
            created=now(),
            results=[result],
            machine={f"{name} (scoring only)": fact for name, fact in machine_info().items()},
            timed_by="tool, compute only" if timings and not timings.includes_copies else "tool",
            caveats=[*(model.caveats if model else ()), *of_matching, *of_reading],
        )
        run = scorer.finish(run, first_copy)
        publish_run(draft, run, batch_set.sources, scorer.labels, first_copy)
    return run


def _described(name: str | None) -> tuple[str | None, Model | None]:
    """Hash a model's file as bench does, and give the model too if it is of a kind that says what it is."""
    if not (name and os.path.isfile(name)):
        return None, None
    with suppress(BinfeedError):  # any device's own format
        if is_converted(name):
            model = find_model(name)
            return model.sha256, model
    return files_sha256([Path(name)]), None
