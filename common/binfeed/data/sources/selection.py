"""Chooses which of a dataset's entries a set is planned with: faults, exclusions and subsets."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

from binfeed.batches.format import Record, is_placed
from binfeed.batches.options import WriteOptions
from binfeed.batches.subset import Subset
from binfeed.core.doubts import doubt
from binfeed.core.errors import MISSING, BinfeedError, UsageError
from binfeed.core.execution.cluster.node_requirements import NodeRequirements, spot_checks
from binfeed.core.progress import note
from binfeed.core.text import counted, printable, reason_table, some_names
from binfeed.data.labels.dataset import Dataset, refuse_faults
from binfeed.data.labels.match import SourceMatcher
from binfeed.data.labels.table import parse_table
from binfeed.data.labels.text import read_lines


def select(records: Iterable[Record], subset: Subset) -> set[str]:
    """Name the samples that `subset` chooses. Samples without a label form one class.

    All samples stand in one queue, of which a limit takes the front, so a smaller selection lies inside a
    larger one. A sample's place is the share of its class that comes before it: every class is served once,
    and from then on in proportion to its size.
    """
    key = str(subset.seed).encode()
    classes: dict[int | None, list[tuple[bytes, str]]] = defaultdict(list)
    for record in records:
        # Stored sets depend on this hash. A random generator's stream may change with its library.
        rank = blake2b(record.source.encode(errors="surrogatepass"), key=key, digest_size=16).digest()
        classes[record.class_label].append((rank, record.source))
    queue: list[tuple[float, bytes, str]] = []
    for members in classes.values():
        kept = sorted(members)[: subset.per_class]
        queue += [(place / len(kept), *member) for place, member in enumerate(kept[: subset.limit])]
    return {source for _, _, source in sorted(queue)[: subset.limit]}


def select_samples(
    dataset: Dataset,
    options: WriteOptions,
    *,
    label_file: Path | None,
    exclude_file: Path | None,
    suffixes: tuple[str, ...],
) -> tuple[list[Record], WriteOptions]:
    """Apply --exclude and the subset: give the records to plan with, and options that record both.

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
    # The next in rank replaces an excluded sample, but not one that proves broken: none is decoded yet.
    unusable = {*options.exclude, *(fault.source for fault in dataset.faults)}
    pool = [record for record in dataset.records if record.source not in unusable]
    chosen = _choose(dataset, pool, options.subset)
    if len(chosen) == len(pool):
        return records, replace(options, subset=None)
    # What is excluded or missing stays in the plan, which thus tells what the choice was made from.
    passed_over = {record.source for record in pool} - chosen
    subset = replace(options.subset, chosen_from=len(pool))
    return [record for record in records if record.source not in passed_over], replace(options, subset=subset)


def read_exclusions(path: Path, root: Path, sources: Collection[str], suffixes: tuple[str, ...]) -> set[str]:
    """Find the sources that --exclude's file names. One that fits none is kept, to be doubted."""
    if not path.exists():
        raise BinfeedError(
            f"{printable(path)} does not exist. verify-dataset writes no file when nothing is broken: "
            "leave --exclude out then, or check the path."
        )
    here, anywhere = SourceMatcher(root, sources), SourceMatcher(root, sources, any_root=True)
    lines = read_lines(path, not_comments=anywhere.hash_names)
    table = parse_table(path, lines, lambda cell: anywhere.rate(cell, suffixes))
    if table is None:
        return {line.strip() for _, line in lines}
    excluded, moved, doubtful = set(), [], []
    for number, name in zip(table.lines, table.column(table.name_columns[0]), strict=True):
        found = here.matches(name)
        if (
            not found
            and here.source_for(name) == name.replace("\\", "/")
            and (found := anywhere.matches(name))
        ):
            moved.append(found[0])
        if len(found) > 1:
            doubtful.append((name, f"line {number:,}: fits {some_names(found)}"))
        excluded.add(found[0] if found else name)
    if doubtful:
        raise BinfeedError(
            f"{printable(path)} has names that fit several files:\n{reason_table(doubtful)}\n"
            "Give each its whole path."
        )
    if moved:
        doubt(
            "other-exclusions",
            f"The list for --exclude may be another dataset's. Its paths begin in another folder, and fit "
            f"{counted(len(moved), 'sample')} by their ends alone: {some_names(moved)}.",
            f"Begin the paths in {printable(path)} from {printable(root)}",
        )
    return excluded - {""}


def requirements_of(dataset: Dataset, versions: Callable[[], Mapping[str, str]] = dict) -> NodeRequirements:
    """Say what a cluster's node needs to read the dataset. `#` begins the place of a clip in its folder."""
    sources = (record.source for record in spot_checks(dataset.records))
    names = dict.fromkeys(name for source in sources for name in (source, source.rpartition("#")[0]))
    return NodeRequirements([dataset.root / name for name in names], versions)


def _choose(dataset: Dataset, pool: Sequence[Record], subset: Subset) -> set[str]:
    if not pool:
        return set()  # the plan says why there is nothing to write
    sizes = Counter(record.class_label for record in pool)
    if subset.per_class is not None:
        if is_placed(pool):
            raise UsageError(
                "--per-class needs one class for each sample, and these have boxes or masks. Use --limit."
            )
        if sizes.keys() == {None}:
            raise BinfeedError(f"--per-class needs labels, and {dataset.root} has none. Use --limit.")
        labels = sorted({record.class_label for record in dataset.records if record.class_label is not None})
        names = dict(enumerate(dataset.class_names))
        if short := [
            f"{names.get(label) or label} ({sizes[label]:,})"
            for label in labels
            if sizes[label] < subset.per_class
        ]:
            note(
                f"Too few samples for --per-class {subset.per_class} in "
                f"{counted(len(short), 'class', 'classes')}: {some_names(short)}. All of those are taken."
            )
    chosen = select(pool, subset)
    if len(chosen) == len(pool):
        note(f"The selection is the whole dataset, which has {counted(len(pool), 'sample')}.")
    elif len(chosen) < len(sizes):
        note(f"--limit {subset.limit} reaches {len(chosen):,} of the {len(sizes):,} classes.")
    return chosen
