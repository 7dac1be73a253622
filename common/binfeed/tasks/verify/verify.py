"""Lists a target, checks every sample, and stores the list of broken files."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from binfeed.core.progress import warn
from binfeed.execution.executor import Executor
from binfeed.labels.tree import natural_key
from binfeed.tasks.verify.checking import Finding, Findings, check_target
from binfeed.tasks.verify.out_path import OutPath
from binfeed.tasks.verify.report import Report
from binfeed.tasks.verify.targets import Selection, open_targets


def verify_dataset(
    name: str,
    selection: Selection,
    *,
    out_path: Path | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> Report:
    """`name` is a folder, a batch set or a config. Without `out_path`, the default is used.

    `ray` is the address of a cluster to do the work.
    """
    inputs = (selection.labelling.labels, selection.labelling.class_map, selection.ann_file)
    listing = OutPath(out_path, [path for path in inputs if isinstance(path, Path)])
    targets = open_targets(name, selection)
    for target in targets:
        listing.keep_clear_of(target.dataset, whole_root=os.path.isdir(name))

    found = Findings()
    checked, ways_out = {}, []
    for target in targets:
        with Executor(workers, ray, target.needs, warn=warn) as executor:
            part = check_target(target, executor)
        checked[target.noun] = part.checked
        found.add(part)
        if part.broken:
            ways_out.append(target.way_out)

    main = targets[-1]
    report = Report(
        target=name,
        root=main.dataset.root,
        checked=checked,
        ignored=main.dataset.ignored,
        layout_fault=main.layout_fault,
        broken=_in_order(found.broken),
        notes=_in_order(found.notes),
        ways_out=ways_out,
    )
    paths = [path for each in report.broken if _names_a_file(each, path := report.path_of(each))]
    return replace(report, out_path=listing.store(list(dict.fromkeys(paths))))


def _names_a_file(finding: Finding, path: str) -> bool:
    """Scripts delete what the list names, and a bad entry may stand for a folder, or for LIST:LINE."""
    return finding.kind != "bad-entry" or not (os.path.isdir(path) or os.path.isfile(path.rpartition(":")[0]))


def _in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (natural_key(each.source), each.kind, natural_key(each.reason)))
