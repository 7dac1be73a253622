"""Lines two runs up, sample to sample and class to class, or says why they cannot be compared."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.class_names import background_columns
from binfeed.batches.copies import distinct
from binfeed.core.arrays import non_finite_fault
from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, reason_table, some_names
from binfeed.verdict.run import OutputInfo, Run
from binfeed.verdict.run_folder import StoredRun, outputs_name
from binfeed.verdict.tasks import CLASSIFICATION, classification, image
from binfeed.verdict.tasks.choose import stated_task, task_named, task_of_labels
from binfeed.verdict.tasks.segmentation import task as segmentation
from binfeed.verdict.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Pairing:
    """Two runs, lined up, and the task by which their main outputs are read.

    The reference's sample i is the run's `order[i]`, and its output n the run's `partners[n]`, if that has
    one. In the main output its column c is the run's c + `column_shift`. A sample's label in the run is its
    label in the reference plus `label_shift`.
    """

    reference: StoredRun
    run: StoredRun
    task: Task[Any]
    order: NDArray[np.int64]
    partners: dict[int, int | None]
    label_shift: int
    column_shift: int

    @cached_property
    def distinct(self) -> NDArray[np.bool_]:
        """The first of the samples that have one tensor, by whichever run knows of more copies.

        With two sets it must be so in both: samples that a faulty preprocessor makes equal are all evidence.
        """
        ours, theirs = distinct(self.reference.first_copy), distinct(self.run.first_copy)[self.order]
        if self.reference.run.batch_set.identity != self.run.run.batch_set.identity:
            return ours | theirs
        return min(ours, theirs, key=np.count_nonzero)

    @property
    def no_figure_reason(self) -> str | None:
        """Why the task's figure cannot be compared, if it cannot."""
        reference, run = self.reference.run, self.run.run
        if reference.model.untrained:
            return "the models are untrained"
        if not _has_targets(self.reference):
            return "the samples have no labels"
        if not self.task.figure_kinds:
            return f"the task is {self.task.name}"
        if not self.task.is_labelled(self.reference.samples):
            return f"the labels are not for {self.task.name}"
        if self.partners[0]:
            return "the runs take different outputs as the main one"
        if reference.label_fault:
            return f"the reference's predictions fit the labels far better if {reference.label_fault}"
        # Labels that fit the reference are sound, so a run that they do not fit is at fault itself.
        is_at_fault = run.doubts and not run.calibrated_samples
        return reference.no_accuracy_reason or (None if is_at_fault else run.no_accuracy_reason)


def width(stored: StoredRun) -> int:
    """Give the number of class scores in the main output, or 0 for any other shape."""
    shape = stored.run.outputs[0].shape
    return shape[0] if len(shape) == 1 else 0


def pair_runs(
    reference: StoredRun,
    run: StoredRun,
    task: str | None = None,
    *,
    by_agreement: bool = False,
    by_psnr: bool = False,
) -> Pairing:
    """Line two runs up. `task` is what --task names. The others tell of --min-agreement and --min-psnr."""
    for stored in (reference, run):
        _require_comparable(stored)
    names = str(reference.folder), str(run.folder)
    order = _order(reference, run, names)
    if reference.run.model.untrained != run.run.model.untrained:
        raise BinfeedError(
            f"The model of {names[run.run.model.untrained]} is untrained and that of "
            f"{names[reference.run.model.untrained]} is not, so they cannot be compared. "
            "Bench both with the same weights."
        )
    _require_like_targets(reference, run, order)
    chosen = _task(reference, run, task, by_agreement, by_psnr)
    for side in (reference, run):
        own = _own_task(side.run)
        if chosen.figure_kinds and side.labels is not None and own not in (None, chosen.name):
            raise BinfeedError(
                f"{side.folder} was made for the task {own}, so its labels were never checked against its "
                f"outputs. Repeat the run with --task {chosen.name}."
            )
    label_shift, column_shift = 0, _presumed_shift(reference, run)
    if reference.labels is not None and run.labels is not None:
        labels = run.labels[order]
        label_shift = int(labels[0] - reference.labels[0])
        by_labels = label_shift + run.run.label_offset - reference.run.label_offset
        is_constant = np.array_equal(labels, reference.labels + label_shift)
        # Labels that count from 1 are the same labels only where a background column accounts for it.
        is_explained = abs(label_shift) == 1 and by_labels == width(run) - width(reference)
        if not is_constant or (label_shift and not is_explained):
            raise _different_labels(reference.sources, reference.labels, labels, names, is_constant)
        column_shift = column_shift if reference.run.model.untrained else by_labels
    if chosen.name != CLASSIFICATION:
        column_shift = 0
    return Pairing(reference, run, chosen, order, _partners(reference, run), label_shift, column_shift)


def _has_targets(stored: StoredRun) -> bool:
    return all(sample.target is not None for sample in stored.samples)


def _require_like_targets(reference: StoredRun, run: StoredRun, order: NDArray[np.int64]) -> None:
    """Refuse runs whose labels differ, unless both are classes, which may be shifted."""
    way_out = "Make both batch sets with the same labels."
    for one, other in ((reference, run), (run, reference)):
        if _has_targets(one) and not _has_targets(other):
            raise BinfeedError(f"{one.folder} has labels and {other.folder} has none. {way_out}")
    if _has_targets(run) and (reference.labels is None or run.labels is None):
        pairs = zip(reference.samples, order.tolist(), strict=True)
        if differing := [ours.source for ours, row in pairs if ours.target != run.samples[row].target]:
            raise BinfeedError(f"The runs give different labels to {some_names(differing)}. {way_out}")


def _task(
    reference: StoredRun, run: StoredRun, named: str | None, by_agreement: bool, by_psnr: bool
) -> Task[Any]:
    """Find the task: the one named, else the one that either run states, else by the labels or the gate."""
    stated = [own for side in (reference, run) if (own := _own_task(side.run))]
    if named is None and len(set(stated)) > 1:
        raise BinfeedError(
            f"The task of {reference.folder} is {stated[0]}, and that of {run.folder} is {stated[1]}. "
            "Choose one with --task."
        )
    name = named or next(iter(stated), None)
    for side in (reference, run):
        if name and task_named(name).decodes != (side.run.decoding is not None):
            holds = (
                f"predictions for {side.run.task}" if side.run.decoding else "outputs that were never decoded"
            )
            raise BinfeedError(f"{side.folder} holds {holds}. Repeat the run with --task {name}.")
    ours, theirs = (next(iter(side.outputs.values()))[0] for side in (reference, run))
    example = theirs if ours.ndim == 1 and ours.size == theirs.size else ours  # a raw file has no shape
    if task := stated_task(named, next(iter(stated), None), example):
        return task
    # Asking for agreement says that the outputs are classes, unless they may as well be a picture.
    if by_agreement and classification.TASK.reads(example):
        return classification.TASK
    if by_agreement and segmentation.is_no_picture(example, reference.channels_last):
        return segmentation.TASK
    if by_psnr and image.TASK.reads(example):
        return image.TASK
    return task_of_labels([sample.target for sample in reference.samples], example)


def _own_task(run: Run) -> str | None:
    """Give the task that a run states, or that its figures bear out."""
    return run.task if run.task_is_stated or run.results[0].figures else None


def _partners(reference: StoredRun, run: StoredRun) -> dict[int, int | None]:
    """Pair the outputs. Those that were decoded meet only where both runs have kept them, in one shape."""
    ours, theirs = (dict(enumerate(stored.run.outputs)) for stored in (reference, run))
    if reference.run.decoding is None:
        return _by_name_or_order(ours, theirs)
    read = [[n for n, each in side.items() if n and each.metric == side[0].metric] for side in (ours, theirs)]
    others = [
        {n: each for n, each in side.items() if n and n not in own}
        for side, own in zip((ours, theirs), read, strict=True)
    ]
    are_alike = [ours[n].shape for n in read[0]] == [theirs[n].shape for n in read[1]]
    decoded = dict(zip(*read, strict=True)) if are_alike else {}
    return {0: 0, **decoded, **_by_name_or_order(*others)}


def _by_name_or_order(ours: dict[int, OutputInfo], theirs: dict[int, OutputInfo]) -> dict[int, int | None]:
    """Pair outputs by name where the run has the reference's first one, else in their order.

    Files' outputs are named by their numbers, so a namesake of another size is no match.
    """
    if not (ours and theirs):
        return dict.fromkeys(ours)
    first, places = next(iter(ours.values())), {each.name: n for n, each in theirs.items()}
    namesake = places.get(first.name)
    if namesake == min(theirs) or (namesake and math.prod(theirs[namesake].shape) == math.prod(first.shape)):
        return {n: places.get(each.name) for n, each in ours.items()}
    return dict.fromkeys(ours) | dict(zip(ours, theirs, strict=False))


def _require_comparable(stored: StoredRun) -> None:
    folder, run = stored.folder, stored.run
    for size in (result.batch_size for result in run.results):
        if (outputs := stored.every_output.get(size)) is None:
            reason = f" ({run.no_accuracy_reason})" if run.no_accuracy_reason else ""
            raise BinfeedError(
                f"{folder} stores no outputs at batch size {size}{reason}, so there is nothing to compare. "
                "Repeat the run."
            )
        for index, (info, output) in enumerate(zip(run.outputs, outputs, strict=True)):
            if output.ndim < 2 or not output.size or output.shape != (len(stored.sources), *info.shape):
                raise BinfeedError(
                    f"{folder / outputs_name(size, index)} is not a row of scores for each sample. Repeat "
                    "the run."
                )
            if fault := non_finite_fault(output, stored.sources):
                raise BinfeedError(
                    f"At batch size {size}, {folder} has {fault}, which predict nothing. "
                    "Look for an overflow if the model runs in float16, and repeat the run."
                )


def _presumed_shift(reference: StoredRun, run: StoredRun) -> int:
    """Find the column shift from the widths, as a run without accuracy records no background class."""
    narrow, wide = sorted((width(reference), width(run)))
    return (width(run) - width(reference)) * background_columns(wide, narrow)


def _order(reference: StoredRun, run: StoredRun, names: tuple[str, str]) -> NDArray[np.int64]:
    places = [{source: row for row, source in enumerate(side.sources)} for side in (reference, run)]
    for name, side, rows in zip(names, (reference, run), places, strict=True):
        if repeated := [source for row, source in enumerate(side.sources) if rows[source] != row]:
            raise BinfeedError(
                f"{name} lists {some_names(repeated)} more than once, so its samples cannot be paired. "
                "Make its batch set again, and repeat the run."
            )
    if places[0].keys() == places[1].keys():
        return np.array([places[1][source] for source in reference.sources], np.int64)
    lines = [
        f"  only in {name}: {counted(len(alone), 'sample')} ({some_names(alone)})"
        for name, own, other in zip(names, places, reversed(places), strict=True)
        if (alone := [source for source in own if source not in other])
    ]
    way_out = (
        "Make both batch sets from the same samples: --tail drop, --on-error skip, --exclude, --limit, "
        "--per-class and --stop-early each leave some out."
        if places[0].keys() & places[1].keys()
        else "Samples are paired by their path within the dataset, so make both batch sets from one folder."
    )
    raise BinfeedError("\n".join(["The runs are over different samples:", *lines, way_out]))


def _different_labels(
    sources: tuple[str, ...],
    reference: NDArray[np.int64],
    run: NDArray[np.int64],
    names: tuple[str, str],
    is_constant: bool,
) -> BinfeedError:
    rows = np.flatnonzero(reference != run).tolist()
    table = [(sources[row], f"{reference[row]} in {names[0]}, {run[row]} in {names[1]}") for row in rows]
    cause = f"Every label differs by {abs(run[0] - reference[0])}: check --label-offset. " * is_constant
    return BinfeedError(
        f"The runs give different labels to {len(rows):,} of {counted(len(sources), 'sample')}:\n"
        f"{reason_table(table, limit=5)}\n{cause}Make both batch sets with the same labels, and where "
        "only one model names its classes, with a --class-map FILE in that order."
    )
