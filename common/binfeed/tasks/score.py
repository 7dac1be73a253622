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

from binfeed.batches.existing import own_listings
from binfeed.batches.format import Contents
from binfeed.batches.reader import BatchSet, finished_manifest
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks
from binfeed.evaluate.measure import plan_offset, skipped_note, with_accuracy
from binfeed.evaluate.metrics.classification import predictions
from binfeed.evaluate.metrics.label_diagnosis import diagnose, label_causes, shift_causes, string_order_causes
from binfeed.evaluate.run import ModelInfo, Result, Run, machine_facts, set_facts
from binfeed.evaluate.run_folder import drafting_run
from binfeed.evaluate.views import is_video_set
from binfeed.vendors.formats import RAW, SUFFIXES, suffix_of
from binfeed.vendors.gather import gather_scores
from binfeed.vendors.layout import OutputHints
from binfeed.vendors.matching import AIS_BENCH, Matched, match_outputs, tool_of
from binfeed.vendors.parts import by_batch, by_sample, whole_set
from binfeed.vendors.timings import with_ais_bench_timings


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """Each field is the flag of its name. `model`, `device` and `precision` are only for the report."""

    dtype: str | None = None
    classes: int | None = None
    output_name: str | None = None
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
    matched = _match(outputs, batch_set, manifest.contents, options, remarks)
    known = _known(matched, batch_set, options)
    result = Result(
        batch_size=batch_set.batch_size if matched.unit != "sample" else 1,
        samples=batch_set.sample_count,
        top1=None,
        top5=None,
        throughput=None,
        latency_ms=None,
    )
    if matched.tool == AIS_BENCH:
        result = with_ais_bench_timings(result, matched.folder, remarks)
    with drafting_run(out) as draft:
        path = draft.outputs_path(result.batch_size)
        scores = gather_scores(matched, batch_set, known, options.output_name, path, remarks)
        offset = 0
        if (labels := batch_set.labels) is not None:
            offset = plan_offset(scores.shape[1], labels, batch_set.class_names, remarks)
            result = with_accuracy(result, scores, labels + offset)
            if warning := _diagnosis(scores, labels, offset, batch_set, manifest.contents):
                remarks.warn(warning)
        for line in skipped_note(batch_set):
            remarks.note(line)
        read = outputs if outputs.is_file() else matched.folder  # later runs will add time-stamped folders
        run = Run(
            model=_model_facts(options.model),
            backend=matched.tool,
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


def _match(
    outputs: Path, batch_set: BatchSet, contents: Contents, options: ScoreOptions, remarks: Remarks
) -> Matched:
    own = {*(file.name for file in contents.files), *own_listings(batch_set.path)}
    folder = batch_set.path.resolve()
    inputs = {folder / name for name in own}
    if not outputs.is_dir():
        _require_whole_set_file(outputs, batch_set, inputs)
        remarks.note(f"{outputs.name} names no samples, so its rows are taken to be in the set's order.")
        return Matched(
            outputs.parent, tool_of(outputs.name), "set", [(whole_set(batch_set), outputs)], [], []
        )
    divisions = [by_batch(batch_set, contents), by_sample(batch_set)]
    matched = match_outputs(outputs, divisions, options.output_name, inputs)
    for remark in matched.remarks:
        remarks.note(remark)
    if matched.unit == "sample":
        remarks.note(
            "The outputs are named after the samples, not after the set's files. The set gives the labels, "
            "and its recipe may not be how the model's inputs were made."
        )
    return matched


def _require_whole_set_file(path: Path, batch_set: BatchSet, inputs: set[Path]) -> None:
    readable = SUFFIXES if len(batch_set) == 1 else (".npy",)
    if not path.is_file() or suffix_of(path.name) not in readable or path.resolve() in inputs:
        cause = "cannot hold the whole set's outputs" if path.exists() else "does not exist"
        raise BinfeedError(f"{path} {cause}. Give the folder of outputs, or one .npy file with all of them.")


def _known(matched: Matched, batch_set: BatchSet, options: ScoreOptions) -> OutputHints:
    suffixes = {suffix_of(file.name) for _, file in matched.files}
    if options.dtype and suffixes - {RAW}:
        raise UsageError(
            f"--dtype is for raw {RAW} outputs, and these are {min(suffixes)} files. Leave it out."
        )
    if options.output_name and matched.tool not in ("msame", AIS_BENCH, "trtexec"):
        raise UsageError("--output-name picks among several outputs, and these files hold one. Leave it out.")
    return OutputHints(
        raw=RAW in suffixes,
        dtype=options.dtype,
        classes=options.classes,
        set_classes=len(batch_set.class_names),
        highest_label=0 if batch_set.labels is None else int(batch_set.labels.max()),
        most_views=batch_set.sample_shape[0] if is_video_set(batch_set) else 1,
    )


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
