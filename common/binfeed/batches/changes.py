"""Names what differs between the plan in a folder and the one that is asked for now."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from binfeed.batches.format import DROPPED, EXCLUDED, DamagedMetadataError, Record
from binfeed.batches.plan import Request, StoredPlan, read_sources

Change = tuple[str, str]

_LONGEST_VALUE = 60


def is_same(old: StoredPlan, new: StoredPlan) -> bool:
    return (old.fingerprint, old.contents) == (new.fingerprint, new.contents)


def name_changes(folder: Path, old: StoredPlan, new: StoredPlan, request: Request) -> list[Change]:
    """What changed and how, for two plans that differ. Causes only: a new source moves every later row."""
    was, now = old.contents.settings, new.contents.settings
    changes = list(_value_changes("", *(replace(each, subset=None).to_json() for each in (was, now))))
    if was.subset != now.subset:
        whole = "the whole dataset"
        before, after = (f"a {each.subset}" if each.subset else whole for each in (was, now))
        changes.append(("selection", f"was {before}, now {after}"))
    elif old.fingerprint != new.fingerprint:
        changes += _source_changes(folder, request)
    first_names = old.contents.files[0].name, new.contents.files[0].name
    return (
        changes
        or _left_out_changes(old, new)
        or _dropped_changes(old, new)
        or [("file names", "were like {}, now {}".format(*first_names))]
    )


def _value_changes(name: str, old: Any, new: Any) -> Iterator[Change]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _value_changes(f"{name} {key.replace('_', ' ')}".lstrip(), old.get(key), new.get(key))
    elif old != new:
        was, now = json.dumps(old, ensure_ascii=False), json.dumps(new, ensure_ascii=False)
        yield name, f"was {was}, now {now}" if max(len(was), len(now)) <= _LONGEST_VALUE else "changed"


def _source_changes(folder: Path, request: Request) -> list[Change]:
    subject = f"the {request.noun}s"
    try:
        earlier = read_sources(folder)
    except DamagedMetadataError:
        return [(subject, "changed")]
    changes = [
        (record.source, _record_change(old, record))
        for record in request.records
        if (old := earlier.pop(record.source, None)) != record
    ]
    changes += [(source, "is gone") for source in earlier]
    return changes or [(subject, "are in another order")]


def _record_change(old: Record | None, new: Record) -> str:
    if old is None:
        return "is new"
    if old.label != new.label:
        return f"label was {old.label}, now {new.label}"
    if old.size != new.size:
        return f"size was {old.size}, now {new.size}"
    return "has another modification time"


def _left_out_changes(old: StoredPlan, new: StoredPlan) -> list[Change]:
    was, now = (
        {sample.source: sample.kind for sample in plan.contents.skipped if sample.kind != DROPPED}
        for plan in (old, new)
    )
    words = {None: "included", EXCLUDED: "excluded"}
    broken = "left out by --on-error skip"
    return [
        (source, f"was {words.get(was.get(source), broken)}, now {words.get(now.get(source), broken)}")
        for source in was | now
        if was.get(source) != now.get(source)
    ]


def _dropped_changes(old: StoredPlan, new: StoredPlan) -> list[Change]:
    """A rebatched set lacks what the set that it was made from had dropped."""
    still = {sample.source for sample in new.contents.skipped}
    return [
        (sample.source, "was lost to --tail drop, now included")
        for sample in old.contents.skipped
        if sample.source not in still
    ]
