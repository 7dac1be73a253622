"""score: the files that another tool wrote for a batch set, to a run."""

import os
from dataclasses import dataclass
from pathlib import Path

from binfeed.backends.timing import summarise
from binfeed.batches.reader import BatchSet, finished_manifest
from binfeed.core.errors import BinfeedError
from binfeed.core.files import files_sha256
from binfeed.core.flags import flag_words, option
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks
from binfeed.core.publishing import drafting
from binfeed.core.text import shell_command
from binfeed.evaluate.copies import find_copies
from binfeed.evaluate.metrics.metric import Scoring
from binfeed.evaluate.run import ModelInfo, Result, Run, machine_info, now, set_info, software_versions
from binfeed.evaluate.run_folder import RUN_FOLDER, outputs_name
from binfeed.evaluate.scoring import RunScorer
from binfeed.models.onnx import read_onnx_file
from binfeed.reports.publish import publish_run
from binfeed.vendors.gather import gather_outputs
from binfeed.vendors.matching import ReadOptions, find_outputs


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(ReadOptions):
    """`model`, `device` and `precision` are only for the report."""

    model: str | None = option("--model", None)
    device: str | None = option("--device", None)
    precision: str | None = option("--precision", None)


def score(outputs: Path, batches: Path, out: Path, options: ScoreOptions) -> Run:
    manifest = finished_manifest(batches)
    batch_set = BatchSet(batches, manifest)  # unchecked: its batch files may be gone
    require_outside(batches, out, "-o")
    remarks = Remarks()
    found = find_outputs(outputs, batch_set, manifest.contents, options, remarks)
    timings = found.timings(remarks)
    result = Result(
        batch_size=timings.batch_size if timings else found.batch_size,
        samples=batch_set.sample_count,
        throughput=timings.throughput if timings else None,
        latency_ms=summarise(timings.call_ms / 1000) if timings else None,
    )
    sha256, classes = _hash_and_classes(options.model)
    with drafting(RUN_FOLDER, out) as draft:
        input_files = [file.name for file in manifest.contents.files]
        scoring = Scoring(batch_set, False, remarks, input_files, model_classes=classes)
        stored = gather_outputs(
            found, scoring, lambda place: draft.file(outputs_name(result.batch_size, place))
        )
        arrays = list(stored.values())
        scorer = RunScorer({name: array[0] for name, array in stored.items()}, scoring)
        first_copy = find_copies(batch_set)
        result = scorer.with_figures(result, arrays, first_copy)
        read = found.source  # later runs will add time-stamped folders
        run = Run(
            model=ModelInfo(name=options.model or "unnamed model", sha256=sha256, untrained=False),
            backend=found.format.tool,
            device=options.device or "an unnamed device",
            device_name="",
            precision=options.precision or "unknown precision",
            versions=software_versions(),
            batch_set=set_info(batch_set),
            command=shell_command(
                ["binfeed", "score", read, "--batches", batches, "-o", out, *flag_words(options)]
            ),
            created=now(),
            results=[result],
            machine={f"{name} (scoring only)": fact for name, fact in machine_info().items()},
            timed_by="tool, compute only" if timings and not timings.includes_copies else "tool",
        )
        run = scorer.finish(run, first_copy)
        publish_run(draft, run, batch_set, first_copy)
    return run


def _hash_and_classes(model: str | None) -> tuple[str | None, tuple[str, ...]]:
    """Hash a model's file as bench does, with any external data, and give the classes that it names."""
    if not (model and os.path.isfile(model)):
        return None, ()
    try:
        file = read_onnx_file(Path(model))
        return file.sha256, file.class_names
    except BinfeedError:  # any device's own format
        return files_sha256([Path(model)]), ()
