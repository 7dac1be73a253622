"""score: the files that another tool wrote for a batch set, to a run."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from binfeed.batches.reader import BatchSet, finished_manifest
from binfeed.commands.evaluate import evaluate
from binfeed.commands.recorder import Job
from binfeed.core.decoding import NO_DECODING, Decoding
from binfeed.core.errors import BinfeedError
from binfeed.core.files import files_sha256
from binfeed.core.ownership import require_outside
from binfeed.runtime.models.kinds import find_model, is_converted
from binfeed.runtime.models.model import Model
from binfeed.runtime.vendors.coco_results import ResultsRunner, holds_results
from binfeed.runtime.vendors.files_runner import FileOptions, FilesRunner
from binfeed.verdict.run import Run


def score(
    outputs: Path,
    batches: Path,
    out: Path,
    options: FileOptions,
    model: str | None = None,
    task: str | None = None,
    decoding: Decoding = NO_DECODING,
) -> Run:
    """Make a run of the files that another tool wrote for a set.

    Args:
        outputs: The tool's folder, one array for the whole set, or COCO's results JSON.
        batches: The set that it read, or just the set's metadata.
        out: The run's folder.
        options: What the files leave open.
        model: Its name or file. One that cannot be read is only for the report.
        task: What the outputs mean.
        decoding: How a detector's become boxes.
    """
    batch_set = BatchSet(batches, finished_manifest(batches))  # unchecked: its batch files may be gone
    require_outside(batches, out, "-o")
    if Path(os.path.realpath(outputs)).is_relative_to(os.path.realpath(out)):
        raise BinfeedError(f"{outputs} lies in {out}, which this run would replace. Give -o another folder.")
    kind = ResultsRunner if holds_results(outputs) else FilesRunner
    runner = kind(_described(model), outputs, batch_set, options)
    # The folder that was read, since the tool's later runs will add time-stamped ones.
    words: list[str | Path] = ["binfeed", "score", runner.source, "--batches", batches, "-o", out]
    words += [*(["--task", task] if task else []), *(["--model", model] if model else [])]
    job = Job(runner=runner, folder=out, made_by="score", command=words, decoding=decoding)
    [run] = evaluate(batch_set, task, [job])
    return run


def _described(name: str | None) -> Model:
    """Give as much of a model as its name or file tells. A file is hashed as bench would hash it."""
    unknown = Model(name=name or "unnamed model")
    if not (name and os.path.isfile(name)):
        return unknown
    with suppress(BinfeedError):  # any device's own format
        if is_converted(name):
            return replace(find_model(name), untrained=False)
    return replace(unknown, sha256=files_sha256([Path(name)]))
