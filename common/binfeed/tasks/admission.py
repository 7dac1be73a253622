"""Decides which of a dataset's entries a set is planned with: faults, exclusions and subsets."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from binfeed.batches.format import Record
from binfeed.batches.subset import Subset
from binfeed.batches.writer import WriteOptions
from binfeed.datasets.dataset import MISSING, Dataset, refuse_faults
from binfeed.datasets.lists.exclusions import read_exclusions
from binfeed.datasets.selection import select
from binfeed.errors import BinfeedError
from binfeed.execution.cluster.needs import Needs, spot_checks
from binfeed.progress import note, warn
from binfeed.text import counted, some_names


def admit(
    dataset: Dataset,
    options: WriteOptions,
    *,
    label_file: Path | None,
    exclude_file: Path | None,
    suffixes: tuple[str, ...],
) -> tuple[list[Record], WriteOptions]:
    """The records to plan with, and the options with their exclusions and subset.

    Refuses a fault that is left in, whether or not its entry would have been chosen.
    """
    # Files that a list names and that are not there join the plan, so that it records them as left out.
    present = {record.source for record in dataset.records} if dataset.faults else set()
    absent = dict.fromkeys(fault.source for fault in dataset.faults if fault.source not in present)
    records = [*dataset.records, *(Record(name, None, 0, 0) for name in absent)]
    if exclude_file:
        excluded = read_exclusions(
            exclude_file, dataset.root, [record.source for record in records], suffixes
        )
        options = replace(options, exclude={*options.exclude, *excluded})
    skippable = MISSING if options.on_error == "skip" else None
    refuse_faults(
        label_file,
        [
            fault
            for fault in dataset.faults
            if fault.kind != skippable and fault.source not in options.exclude
        ],
    )
    if options.subset is None:
        return records, options
    pool = [record for record in dataset.records if record.source not in options.exclude]
    chosen = _choose(dataset, pool, options.subset)
    if len(chosen) == len(pool):
        return records, replace(options, subset=None)
    # What is excluded or missing stays in the plan, which thus tells what the choice was made from.
    passed_over = {record.source for record in pool} - chosen
    subset = replace(options.subset, chosen_from=len(pool))
    return [record for record in records if record.source not in passed_over], replace(options, subset=subset)


def needs_of(dataset: Dataset, versions: Callable[[], Mapping[str, str]] = dict) -> Needs:
    """What a cluster's node needs to read the dataset. `#` begins the place of a clip in its folder."""
    sources = (record.source for record in spot_checks(dataset.records))
    names = dict.fromkeys(name for source in sources for name in (source, source.rpartition("#")[0]))
    return Needs([dataset.root / name for name in names], versions)


def _choose(dataset: Dataset, pool: Sequence[Record], subset: Subset) -> set[str]:
    if not pool:
        return set()  # the plan says why there is nothing to write
    sizes = Counter(record.label for record in pool)
    if subset.per_class is not None:
        if sizes.keys() == {None}:
            raise BinfeedError(f"--per-class needs labels, and {dataset.root} has none. Use --limit.")
        labels = sorted({record.label for record in dataset.records if record.label is not None})
        names = dict(enumerate(dataset.class_names))
        if short := [
            f"{names.get(label) or label} ({sizes[label]:,})"
            for label in labels
            if sizes[label] < subset.per_class
        ]:
            warn(
                f"Too few samples for --per-class {subset.per_class} in "
                f"{counted(len(short), 'class', 'classes')}: {some_names(short)}."
            )
    chosen = select(pool, subset)
    if len(chosen) == len(pool):
        note(f"The selection is the whole dataset, which has {counted(len(pool), 'sample')}.")
    elif len(chosen) < len(sizes):
        note(f"--limit {subset.limit} reaches {len(chosen):,} of the {len(sizes):,} classes.")
    return chosen
