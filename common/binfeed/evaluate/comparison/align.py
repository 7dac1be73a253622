"""Lines two runs up, sample to sample and class to class, or says why they cannot be compared."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, reason_table, some_names
from binfeed.evaluate.metrics.classification import background_columns
from binfeed.evaluate.outputs import non_finite_fault
from binfeed.evaluate.run_folder import StoredRun, outputs_name, read_run


@dataclass(frozen=True, eq=False)
class Pairing:
    """Two runs, lined up.

    The reference's sample i is the run's `order[i]`, and its column c the run's c + `column_shift`.
    A sample's label in the run is its label in the reference plus `label_shift`.
    """

    reference: StoredRun
    run: StoredRun
    order: NDArray[np.int64]
    label_shift: int
    column_shift: int

    @property
    def same_classes(self) -> bool:
        """Whether the outputs score the same classes, apart from a background class."""
        return width(self.run) - width(self.reference) == self.column_shift


def width(stored: StoredRun) -> int:
    return int(next(iter(stored.outputs.values())).shape[1])


def pair_runs(reference_folder: Path, run_folder: Path) -> Pairing:
    reference, run = _read_comparable(reference_folder), _read_comparable(run_folder)
    names = str(reference_folder), str(run_folder)
    order = _order(reference, run, names)
    if reference.run.model.untrained != run.run.model.untrained:
        raise BinfeedError(
            f"The model of {names[run.run.model.untrained]} is untrained and that of "
            f"{names[reference.run.model.untrained]} is not, so they cannot be compared. "
            "Bench both with the same weights."
        )
    if (reference.labels is None) != (run.labels is None):
        raise BinfeedError(
            f"{names[reference.labels is None]} has labels and {names[run.labels is None]} has none. "
            "Make both batch sets with the same labels."
        )
    extra_columns = width(run) - width(reference)
    if reference.labels is None or run.labels is None:
        return Pairing(reference, run, order, 0, _presumed_shift(reference, run))
    labels = run.labels[order]
    label_shift = int(labels[0] - reference.labels[0])
    column_shift = label_shift + run.run.label_offset - reference.run.label_offset
    is_constant = np.array_equal(labels, reference.labels + label_shift)
    # Labels that count from 1 are the same labels only where a background column accounts for it.
    if not is_constant or (label_shift and (abs(label_shift) > 1 or column_shift != extra_columns)):
        raise _different_labels(reference.sources, reference.labels, labels, names, is_constant)
    if reference.run.model.untrained:
        column_shift = _presumed_shift(reference, run)
    return Pairing(reference, run, order, label_shift, column_shift)


def _presumed_shift(reference: StoredRun, run: StoredRun) -> int:
    """Find the column shift from the widths, as a run without accuracy records no background class."""
    narrow, wide = sorted((width(reference), width(run)))
    return (width(run) - width(reference)) * background_columns(wide, narrow)


def _read_comparable(folder: Path) -> StoredRun:
    stored = read_run(folder)
    for size in (result.batch_size for result in stored.run.results):
        if (scores := stored.outputs.get(size)) is None:
            reason = f" ({stored.run.no_accuracy_reason})" if stored.run.no_accuracy_reason else ""
            raise BinfeedError(
                f"{folder} stores no outputs at batch size {size}{reason}, so there is nothing to compare. "
                "Give a run of a model that scores classes."
            )
        if scores.ndim != 2 or not scores.size or scores.shape != (len(stored.sources), width(stored)):
            raise BinfeedError(
                f"{folder / outputs_name(size)} is not a row of scores for each sample. Repeat the run."
            )
        if fault := non_finite_fault(scores, stored.sources):
            raise BinfeedError(
                f"At batch size {size}, {folder} has {fault}, which predict nothing. "
                "Look for an overflow if the model runs in float16, and repeat the run."
            )
    return stored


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
        "Make both batch sets from the same samples: --tail drop, --on-error skip, --exclude, --limit and "
        "--per-class each leave some out."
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
        f"{reason_table(table, limit=5)}\n{cause}Make both batch sets with the same labels."
    )
