"""The plan of a set: which sample goes into which row of which file, and how two plans differ."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from binfeed.batches.format import (
    DROPPED,
    EXCLUDED,
    METADATA,
    PLAN,
    SOURCES,
    BatchFile,
    Contents,
    Record,
    Settings,
    Skipped,
    load_metadata,
    new_checksum,
    parsing_metadata,
    records_json,
    valid_file_name,
)
from binfeed.batches.targets import in_set
from binfeed.core.boxes import Objects
from binfeed.core.checked_json import DamagedFileError, from_json
from binfeed.core.doubts import BLANK_PICTURES
from binfeed.core.errors import BinfeedError
from binfeed.core.files import sync_folder, write_json, write_lines
from binfeed.core.sample import TargetFile, pop_target
from binfeed.core.text import counted, reason_table, some_names

FileName = Callable[[int, Sequence[Record]], str]
"""Names a batch file, given its index and its samples."""
Naming = Literal["labels", "index", "npy"]
"""bin0-1_3_7.bin, test_0.bin or test_0.npy."""
_Change = tuple[str, str]

LONGEST_NAME_BYTES = 255
_FINGERPRINT_RECORDS = 4096
_LONGEST_VALUE = 60


@dataclass(frozen=True)
class StoredPlan:
    """What plan.json says. `screened` tells that every sample was checked first."""

    contents: Contents
    fingerprint: str
    screened: bool

    @property
    def broken(self) -> list[Skipped]:
        return [sample for sample in self.contents.skipped if sample.kind not in (EXCLUDED, DROPPED)]


@dataclass(frozen=True)
class Plan(StoredPlan):
    """A stored plan with its records, one for each real row."""

    records: Sequence[Record]

    def records_of(self, index: int) -> Sequence[Record]:
        size = self.contents.settings.batch_size
        return self.records[index * size : (index + 1) * size]


@dataclass(frozen=True)
class Request:
    """The set to be written. `records` still holds the samples that will be left out.

    `left_out` are those that are known to be absent already, with their reasons.
    """

    settings: Settings
    records: Sequence[Record]
    exclude: Collection[str]
    file_name: FileName
    noun: str
    left_out: Sequence[Skipped] = ()

    @cached_property
    def wanted(self) -> list[Record]:
        """The records that are neither excluded nor known to be absent."""
        absent = {*self.exclude, *(sample.source for sample in self.left_out)}
        return [record for record in self.records if record.source not in absent]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.records)


def fingerprint_of(records: Sequence[Record]) -> str:
    """Hash the records, to tell if a sample is added, moved, relabelled or modified."""
    checksum = new_checksum()
    for first in range(0, len(records), _FINGERPRINT_RECORDS):
        checksum.update(records_json(list(records[first : first + _FINGERPRINT_RECORDS])).encode())
    return checksum.hexdigest()


def make_plan(request: Request, broken: Iterable[Skipped] | None = None) -> Plan:
    """Deal the samples into files. `broken` is what checking them all found, or None if none was checked."""
    # As it will be read back, so that the two compare equal.
    class_names = tuple(map(str, request.settings.class_names))
    settings = Settings.from_json(replace(request.settings, class_names=class_names).to_json())
    size = settings.batch_size
    left_out = {sample.source: sample for sample in (*request.left_out, *(broken or ()))}
    left_out.update((source, Skipped(source, EXCLUDED, "excluded on request")) for source in request.exclude)
    records = [record for record in request.records if record.source not in left_out]
    skipped = [left_out[record.source] for record in request.records if record.source in left_out]
    _require_a_batch(request, len(records), skipped)
    _require_unique([record.source for record in records], f"Each {request.noun} may be listed only once")
    if settings.tail == "drop" and (extra := len(records) % size):
        skipped += [Skipped(record.source, DROPPED, "in the short last batch") for record in records[-extra:]]
        del records[-extra:]
    batches = (records[first : first + size] for first in range(0, len(records), size))
    files = tuple(BatchFile(request.file_name(index, rows), len(rows)) for index, rows in enumerate(batches))
    _require_usable([file.name for file in files])
    return Plan(Contents(settings, files, tuple(skipped)), request.fingerprint, broken is not None, records)


def write_plan(folder: Path, plan: Plan, request: Request) -> None:
    write_lines(folder / SOURCES, map(records_json, request.records))
    stored = plan.contents.to_json() | {"fingerprint": plan.fingerprint, "screened": plan.screened}
    write_json(folder / PLAN, stored)
    # The plan is the proof that the batch files are ours, so it reaches the disk before they do.
    sync_folder(folder / METADATA)


def read_plan(folder: Path) -> StoredPlan:
    stored = load_metadata(folder / PLAN)
    with parsing_metadata(folder / PLAN):
        fingerprint, screened = from_json(str, stored["fingerprint"]), from_json(bool, stored["screened"])
        return StoredPlan(Contents.from_json(stored), fingerprint, screened)


def read_sources(folder: Path) -> dict[str, Record]:
    """Read the records that the stored plan was made from."""
    with parsing_metadata(folder / SOURCES), (folder / SOURCES).open("rb") as lines:
        return {record.source: record for record in (_record(folder, json.loads(line)) for line in lines)}


def _record(folder: Path, stored: list[Any]) -> Record:
    if not isinstance(keys := stored[1], dict):
        return from_json(Record, stored)
    return from_json(Record, [stored[0], None, *stored[2:]])._replace(label=in_set(folder, pop_target(keys)))


def file_namer(naming: Naming, batch_size: int) -> FileName:
    if naming == "labels":
        return partial(_name_with_labels, batch_size)
    return partial(index_name, suffix=".npy") if naming == "npy" else index_name


def index_name(index: int, records: Sequence[Record], suffix: str = ".bin") -> str:
    return f"test_{index}{suffix}"


def _name_with_labels(batch_size: int, index: int, records: Sequence[Record]) -> str:
    """Name a file like `bin0-1_3_7.bin`. A short last batch is named with the full range too."""
    labels = "".join(f"_{record.label}" for record in records if record.class_label is not None)
    return f"bin{index * batch_size}-{(index + 1) * batch_size - 1}{labels}.bin"


def _require_a_batch(request: Request, count: int, skipped: Sequence[Skipped]) -> None:
    size, noun = request.settings.batch_size, request.noun
    if not request.records:
        raise BinfeedError(f"Nothing to write: there are no {noun}s. Check the source.")
    if not count:
        table = reason_table([(sample.source, sample.reason) for sample in skipped])
        raise BinfeedError(
            f"Nothing to write: every {noun} is left out:\n{table}\nFix them, or exclude fewer."
        )
    if request.settings.tail == "drop" and count < size:
        raise BinfeedError(
            f"Nothing to write: a batch of {size:,} is more than the {counted(count, noun)}, and --tail drop "
            f"leaves a short batch out. Pass --batch-size {count} or less, or --tail pad."
        )


def _require_unique(names: Sequence[str], rule: str) -> None:
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise BinfeedError(f"{rule}. Repeated: {some_names(repeated)}.")


def _require_usable(names: Sequence[str]) -> None:
    for name in names:
        if (length := len(os.fsencode(valid_file_name(name)))) > LONGEST_NAME_BYTES:
            raise BinfeedError(
                f"The file name {name[:40]}... would be {length:,} bytes long, and file systems allow "
                f"{LONGEST_NAME_BYTES}. Pass --naming index, or use a smaller batch size."
            )
    _require_unique(names, "Each batch file needs a name of its own")


def is_same(old: StoredPlan, new: StoredPlan) -> bool:
    """Whether two plans give the same set."""
    return (old.fingerprint, deciding(old.contents)) == (new.fingerprint, deciding(new.contents))


def deciding(contents: Contents) -> Contents:
    """Leave out what changes no byte or sample, such as an image recipe's name, or a tail that has no use."""
    settings = contents.settings
    names = ("name", "model", "changed") if settings.recipe.get("kind") == "image" else ()
    recipe = {key: value for key, value in settings.recipe.items() if key not in names}
    is_short = contents.files[-1].rows < settings.batch_size
    has_tail = is_short or any(sample.kind == DROPPED for sample in contents.skipped)
    tail = settings.tail if has_tail else "pad"
    # Listing a dataset finds the other caveats again, but only decoding it would find this one.
    caveats = tuple(each for each in settings.caveats if each.name == BLANK_PICTURES)
    settings = replace(settings, recipe=recipe, tail=tail, caveats=caveats, made_by=None)
    return replace(contents, settings=settings)


def list_changes(folder: Path, old: StoredPlan, new: StoredPlan, request: Request) -> list[_Change]:
    """Say how two plans differ. It names causes only, since a new source moves every later row."""
    was, now = (
        replace(deciding(plan.contents).settings, tail=plan.contents.settings.tail) for plan in (old, new)
    )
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


def _value_changes(name: str, old: Any, new: Any) -> Iterator[_Change]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _value_changes(f"{name} {key.replace('_', ' ')}".lstrip(), old.get(key), new.get(key))
    elif old != new:
        was, now = json.dumps(old, ensure_ascii=False), json.dumps(new, ensure_ascii=False)
        yield name, f"was {was}, now {now}" if max(len(was), len(now)) <= _LONGEST_VALUE else "changed"


def _source_changes(folder: Path, request: Request) -> list[_Change]:
    subject = f"the {request.noun}s"
    try:
        earlier = read_sources(folder)
    except DamagedFileError:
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
    if old.label != new.label and Objects in (type(old.label), type(new.label)):
        return "has other boxes"
    if old.label != new.label and any(isinstance(each.label, TargetFile) for each in (old, new)):
        return "has another mask or target, or its values have other classes"
    if old.label != new.label:
        return f"label was {old.label}, now {new.label}"
    if old.size != new.size:
        return f"size was {old.size}, now {new.size}"
    return "has another modification time"


def _left_out_changes(old: StoredPlan, new: StoredPlan) -> list[_Change]:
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


def _dropped_changes(old: StoredPlan, new: StoredPlan) -> list[_Change]:
    """List the samples that a rebatched set lacks because the set that it came from had dropped them."""
    still = {sample.source for sample in new.contents.skipped}
    return [
        (sample.source, "was lost to --tail drop, now included")
        for sample in old.contents.skipped
        if sample.source not in still
    ]
