"""Checks every sample of a source, reports what is broken, and stores the list of broken files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from binfeed.batches.format import MANIFEST
from binfeed.batches.reader import is_batch_set
from binfeed.commands.broken_list import BROKEN_FILES, require_list_path, store_list
from binfeed.commands.sources import open_source
from binfeed.core.doubts import Caveat, DoubtError, accepting, collecting_unsettled, gathering_caveats
from binfeed.core.errors import BinfeedError
from binfeed.core.execution.executor import Executor
from binfeed.core.names import natural_key
from binfeed.core.progress import note, silence
from binfeed.data.sources.batch_set import BatchSetSource
from binfeed.data.sources.checking import Findings, run_checks
from binfeed.data.sources.options import NO_OPTIONS, SourceOptions
from binfeed.data.sources.source import Checks, Finding, Source
from binfeed.recipes.openmmlab.config import is_config

_FORMAT = 1


@dataclass(frozen=True)
class Report:
    """What verify-dataset found. A finding's source lies under `root`.

    `checked` and `ignored` count by singular phrases, for `text.counted`. `layout_fault` tells what is wrong
    with the dataset as a whole, which includes each doubt. `caveats` are what was accepted or left out.
    """

    target: str
    root: Path
    checked: Mapping[str, int]
    ignored: Mapping[str, int]
    layout_fault: str | None
    broken: Sequence[Finding]
    notes: Sequence[Finding]
    ways_out: Sequence[str]
    out_path: Path | None = None
    caveats: Sequence[Caveat] = ()

    @property
    def ok(self) -> bool:
        return not self.broken and self.layout_fault is None

    def path_of(self, finding: Finding) -> str:
        return str(self.root / finding.source)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "target": self.target,
            "ok": self.ok,
            "checked": dict(self.checked),
            "ignored": dict(self.ignored),
            "layout_fault": self.layout_fault,
            "caveats": [asdict(each) for each in self.caveats],
            "broken": [{"path": self.path_of(each), **each._asdict()} for each in self.broken],
            "notes": [{"path": self.path_of(each), **each._asdict()} for each in self.notes],
            "out_path": self.out_path and str(self.out_path),
        }


def open_to_check(target: str, options: SourceOptions = NO_OPTIONS) -> Source:
    """Open verify-dataset's TARGET, which may also be a config's path or shipped name."""
    options = replace(options, labelling=replace(options.labelling, needs_every_file=False))  # it lists them
    if is_config(target):
        return open_source(None, replace(options, config=target), only_checking=True)
    return open_source(target, options, only_checking=True)


def verify(
    source: Source, *, out_path: Path | None = None, workers: int | None = None, ray: str | None = None
) -> Report:
    """Check every sample, and list the broken files.

    Args:
        source: The dataset or set, from `open_to_check`.
        out_path: The list to write, by default brokenfiles.log.
        workers: How many check at once, by default one a core.
        ray: The address of a cluster to do the work.
    """
    main = _checks_despite_doubts(source)
    folder = source.target if not source.options.config and os.path.isdir(source.path) else None
    parts = {source.unit: main}
    if folder and not isinstance(source, BatchSetSource):  # a set may have been written among its samples
        if os.path.exists(folder / MANIFEST):
            parts = {BatchSetSource.unit: BatchSetSource(folder).checks(), **parts}
        elif is_batch_set(folder):
            note(f"{source.name} also holds an unfinished batch set, which is not checked.")

    list_path, obstacle = out_path or BROKEN_FILES, None
    is_list_wanted = os.path.realpath(list_path) != os.devnull
    try:
        if is_list_wanted:
            require_list_path(list_path, main.dataset, _input_files(source), whole_root=folder is not None)
    except BinfeedError as error:
        if out_path:
            raise
        obstacle = error  # a default that nobody chose is no reason to leave the dataset unchecked

    found, checked, ways_out = Findings(), {}, []
    for unit, checks in parts.items():
        with Executor(workers, ray, checks.needs) as executor:
            part = run_checks(checks, unit, executor)
        checked[unit] = part.checked
        found.add(part)
        if part.broken:
            ways_out.append(checks.way_out)

    report = Report(
        target=source.name,
        root=main.dataset.root,
        checked=checked,
        ignored=main.dataset.ignored,
        layout_fault=main.layout_fault,
        broken=_in_order(found.broken),
        notes=_in_order(found.notes),
        ways_out=ways_out,
        caveats=source.caveats,
    )
    paths = [path for each in report.broken if _names_a_file(each, path := report.path_of(each))]
    if obstacle and paths:
        note(f"The list of broken files was not written. {obstacle}")
    if obstacle or not is_list_wanted:
        return report
    return replace(report, out_path=store_list(list_path, list(dict.fromkeys(paths))))


def _checks_despite_doubts(source: Source) -> Checks:
    """List the samples, going past each doubt, which becomes part of the `layout_fault`."""
    refused: dict[str, str] = {}  # the messages, by the name that would accept each
    with collecting_unsettled() as messages, gathering_caveats() as caveats:
        while True:
            try:
                with accepting(refused), silence() if refused else nullcontext():
                    checks = source.checks()
                break
            except DoubtError as error:
                if error.name is None or error.name in refused:
                    raise
                refused[error.name] = str(error)
    # A source may list its files before its samples, and so outside its own gathering.
    source.caveats = [each for each in dict.fromkeys([*source.caveats, *caveats]) if each.name not in refused]
    faults = dict.fromkeys(filter(None, [*refused.values(), *messages, checks.layout_fault]))
    return replace(checks, layout_fault="\n".join(faults) or None)


def _input_files(source: Source) -> list[Path]:
    options = source.options
    given = (options.labelling.labels, options.labelling.class_map, options.ann_file, source.target)
    return [path for path in given if isinstance(path, Path)]


def _names_a_file(finding: Finding, path: str) -> bool:
    """Whether `path` is a sample. Scripts delete what is listed, and an entry may be a folder or a list."""
    return finding.kind != "bad-entry" or not (os.path.isdir(path) or os.path.isfile(path.rpartition(":")[0]))


def _in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (natural_key(each.source), each.kind, natural_key(each.reason)))
