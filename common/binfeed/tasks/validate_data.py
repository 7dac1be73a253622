"""validate's data: verified, then made into the reference model's batches."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from binfeed.batches.reader import BatchSet
from binfeed.batches.writer import WriteOptions
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.progress import note
from binfeed.core.text import counted
from binfeed.images.cifar.choice import CifarChoice
from binfeed.models.model import Model
from binfeed.tasks.bench_inputs import FOLDER_BATCH_SIZE, BenchOptions
from binfeed.tasks.preprocess_images import preprocess_images
from binfeed.tasks.preprocess_mmpretrain import preprocess_mmpretrain
from binfeed.tasks.preprocess_video import preprocess_video
from binfeed.tasks.verify.report import Report
from binfeed.tasks.verify.targets import Selection
from binfeed.tasks.verify.verify import verify_dataset

_VIDEO_BATCH_SIZE = 1  # one video's views can take 100 MB


def verify(
    source: Path | str,
    selection: Selection,
    listing: Path,
    show: Callable[[Report], None],
    *,
    skip: bool | None,
) -> set[str]:
    """The broken samples, if they are to be skipped. `skip` is None where they cannot be."""
    report = verify_dataset(str(source), selection, out_path=listing)
    show(report if skip is None else replace(report, ways_out=()))
    broken = {finding.source for finding in report.broken}
    if report.layout_fault:
        raise BinfeedError(f"Nothing was measured, because the layout of {source} gives no sure labels.")
    if broken and not skip:
        way_out = "" if skip is None else " Fix them, or pass --on-error skip to leave them out."
        raise BinfeedError(
            f"Nothing was measured: the data has {counted(len(broken), 'broken file')}.{way_out}"
        )
    return broken


def require_config_choices(reference: Model, options: BenchOptions, cifar: CifarChoice) -> None:
    """A config lists and labels its own dataset. Only a list of videos can be swapped."""
    assert reference.config_recipe is not None
    labelling = (
        replace(options.labelling, labels=None) if reference.config_recipe.is_video else options.labelling
    )
    if flags := [*labelling.flags(), *cifar.flags()]:
        raise UsageError(
            f"{reference.name} lists and labels its own dataset, so {flags[0]} would have no effect. "
            "Change the dataset with --cfg-options."
        )


def preprocess(
    source: Path,
    out: Path,
    reference: Model,
    options: BenchOptions,
    cifar: CifarChoice,
    writing: WriteOptions,
) -> BatchSet:
    if reference.recipe:
        result = preprocess_images(
            source,
            out,
            recipe=reference.recipe,
            batch_size=FOLDER_BATCH_SIZE,
            labelling=options.labelling,
            cifar=cifar,
            options=writing,
        )
    elif reference.config_recipe and reference.config_recipe.is_video:
        result = preprocess_video(
            reference.name,
            out,
            batch_size=_VIDEO_BATCH_SIZE,
            cfg_options=options.cfg_options,
            ann_file=options.labelling.labels,
            data_root=source,
            naming="index",
            options=writing,
        )
    else:
        result = preprocess_mmpretrain(
            reference.name,
            options.cfg_options,
            source,
            out,
            batch_size=FOLDER_BATCH_SIZE,
            tail="pad",
            file_format="bin",
            exclude_file=None,
            options=writing,
        )
    batch_set = result.written.batch_set
    samples = counted(batch_set.sample_count, result.noun)
    note(
        f"Preprocessed {samples} into {out}."
        if result.written.files_written
        else f"Reusing the {samples} in {out}."
    )
    return batch_set
