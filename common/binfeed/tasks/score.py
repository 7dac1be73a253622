"""score: the files that another tool wrote for a batch set, to a run."""

import hashlib
import os
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import Contents
from binfeed.batches.reader import BatchSet, finished_manifest
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks
from binfeed.evaluate.measure import plan_offset, skipped_note, with_accuracy
from binfeed.evaluate.metrics.classification import predictions
from binfeed.evaluate.metrics.label_diagnosis import diagnose, label_causes, shift_causes, string_order_causes
from binfeed.evaluate.run import ModelInfo, Result, Run, machine_facts, set_facts
from binfeed.evaluate.run_folder import drafting_run
from binfeed.evaluate.timing import summarise
from binfeed.vendors.gather import gather_scores
from binfeed.vendors.matching import ReadOptions, find_outputs


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(ReadOptions):
    """Each field is the flag of its name. `model`, `device` and `precision` are only for the report."""

    model: str | None = None
    device: str | None = None
    precision: str | None = None

    def flags(self) -> list[str]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return [word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", str(value))]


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
        top1=None,
        top5=None,
        throughput=1000 * timings.batch_size / float(timings.call_ms.mean()) if timings else None,
        latency_ms=summarise(timings.call_ms / 1000) if timings else None,
    )
    with drafting_run(out) as draft:
        path = draft.outputs_path(result.batch_size)
        scores = gather_scores(found, batch_set, path, remarks)
        offset = 0
        if (labels := batch_set.labels) is not None:
            offset = plan_offset(scores.shape[1], labels, batch_set.class_names, remarks)
            result = with_accuracy(result, scores, labels + offset)
            if warning := _diagnosis(scores, labels, offset, batch_set, manifest.contents):
                remarks.warn(warning)
        for line in skipped_note(batch_set):
            remarks.note(line)
        read = found.source  # later runs will add time-stamped folders
        run = Run(
            model=_model_facts(options.model),
            backend=found.format.tool,
            device=options.device or "an unnamed device",
            device_name="",
            precision=options.precision or "unknown precision",
            versions={"binfeed": version("binfeed"), "python": python_version()},
            batch_set=set_facts(batch_set),
            command=shlex.join(
                ["binfeed", "score", str(read), "--batches", str(batches), "-o", str(out), *options.flags()]
            ),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            results=[result],
            no_accuracy_reason="the set has no labels" if labels is None else None,
            label_offset=offset,
            notes=remarks.notes,
            warnings=remarks.warnings,
            machine={f"{name} (scoring only)": fact for name, fact in machine_facts().items()},
        )
        draft.publish(run, batch_set.sources, labels)
    return run


def _diagnosis(
    scores: NDArray[Any], labels: NDArray[np.int64], offset: int, batch_set: BatchSet, contents: Contents
) -> str | None:
    columns, width, size = labels + offset, scores.shape[1], batch_set.batch_size
    remedy = "Check which input each output is saved for, and the label file for a line too many or too few."
    causes = [
        *label_causes(labels, offset, batch_set.class_names, width),
        *shift_causes(columns, remedy, size),
        *string_order_causes(columns, batch_set.sources, [file.name for file in contents.files], size),
    ]
    return diagnose(predictions(scores), columns, width, causes)


def _model_facts(model: str | None) -> ModelInfo:
    sha256 = None
    if model and os.path.isfile(model):
        with open(model, "rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return ModelInfo(name=model or "unnamed model", sha256=sha256, untrained=False)
