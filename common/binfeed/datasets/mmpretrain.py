"""Lists the dataset of an mmpretrain config, as training would see it."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from binfeed.batches.format import Record, Skipped
from binfeed.datasets.dataset import Dataset
from binfeed.datasets.mmpretrain_build import Part, build_parts
from binfeed.datasets.mmpretrain_lines import misreading
from binfeed.errors import BinfeedError
from binfeed.text import counted

if TYPE_CHECKING:
    from mmengine import Config

# Without a class count, this keeps a stray number from being taken for one.
_MOST_CLASSES = 1_000_000


class _Entry(NamedTuple):
    path: str
    label: Any
    place: str


def list_mmpretrain(config: "Config", phase: str) -> Dataset:
    """The files of the "train", "val" or "test" dataset, each once. `root / source` is mmpretrain's path.

    A record has a label only if mmpretrain gives it a single one, and that is in range.
    """
    parts = build_parts(config, phase)
    entries = [list(_entries(part, phase)) for part in parts]
    if not any(entries):
        raise BinfeedError(f"{phase}_dataloader.dataset has no samples. Check its annotation file.")
    listing = _Listing(_common_root(parts, entries), _head_classes(config))
    for part, its_entries in zip(parts, entries, strict=True):
        listing.add(part, its_entries)
    records = listing.records
    class_names = max((part.class_names for part in parts), key=len)
    class_count = 1 + max((record.label for record in records if record.label is not None), default=-1)
    class_names += tuple(map(str, range(len(class_names), class_count)))
    faults = list(dict.fromkeys(listing.faults))  # joined datasets may share a list
    return Dataset(Path(listing.root), records, class_names, {}, demo=False, faults=faults)


def _entries(part: Part, phase: str) -> Iterator[_Entry]:
    numbers: defaultdict[str, list[int]] = defaultdict(list)
    for line in reversed(part.lines):
        if line.entry:
            numbers[os.path.join(part.prefix, line.name)].append(line.number)
    list_name = os.path.basename(part.ann_file)
    for index, sample in enumerate(part.samples, 1):
        paths = sample.get("img_path") if isinstance(sample, Mapping) else None
        if paths is None:
            raise BinfeedError(
                f"Sample {index:,} of {phase}_dataloader.dataset has no img_path, so there is no image file "
                "to check. Give a config whose dataset loads images from files."
            )
        several = isinstance(paths, list | tuple)
        label = None if several else sample.get("gt_label")
        if isinstance(label, np.generic | np.ndarray):
            label = label.tolist()
        for path in map(str, paths if several else [paths]):
            place = f"line {numbers[path].pop()} of {list_name}" if numbers.get(path) else f"sample {index}"
            yield _Entry(_tidy(path), label, place)


def _tidy(path: str) -> str:
    """As pathlib writes it, which is too slow to ask about each of a million paths."""
    return Path(path).as_posix() if "//" in path or "./" in path or path.endswith(("/", ".")) else path


def _common_root(parts: Sequence[Part], entries: Sequence[Sequence[_Entry]]) -> str:
    """The folder that all prefixes share, ready for a name to be added. A path outside it is absolute."""
    try:
        root = os.path.join(os.path.commonpath([part.prefix for part in parts]), "")
    except ValueError:  # some are absolute and some relative
        return ""
    paths = (entry.path for its_entries in entries for entry in its_entries)
    return root if all(path.startswith((root, "/")) for path in paths) else ""


def _head_classes(config: "Config") -> int | None:
    """Other models' heads do not predict the dataset's labels, and one output may stand for two classes."""
    model = config.get("model") or {}
    kind = model.get("type")
    if not str(getattr(kind, "__name__", kind)).endswith("ImageClassifier"):
        return None
    count = (model.get("head") or {}).get("num_classes")
    return count if isinstance(count, int) and count > 1 else None


class _Listing:
    def __init__(self, root: str, head_classes: int | None) -> None:
        self.root = root
        self.records: list[Record] = []
        self.faults: list[Skipped] = []
        self._head_classes = head_classes
        self._first: dict[str, tuple[_Entry, Part]] = {}

    def add(self, part: Part, entries: Sequence[_Entry]) -> None:
        list_source = os.path.abspath(part.ann_file)
        self.faults += [
            Skipped(f"{list_source}:{line.number}", "bad-entry", f"line {line.number}: {line.fault}")
            for line in part.lines
            if line.fault
        ]
        limit = self._label_limit(part)
        for entry in entries:
            source = entry.path.removeprefix(self.root) or "."
            label = self._checked_label(entry, source, *limit)
            if source in self._first:
                self._check_repeat(entry, source, part)
            else:
                self._first[source] = (entry, part)
                self._add_file(entry, source, label)

    def _label_limit(self, part: Part) -> tuple[int, str]:
        named, head = len(part.class_names), self._head_classes
        if head and (not named or head < named):
            return head, f"model.head.num_classes is {head:,}"
        if named:
            return named, f"the dataset has {counted(named, 'class', 'classes')}"
        return _MOST_CLASSES, f"labels run from 0 to {_MOST_CLASSES - 1:,}"

    def _checked_label(self, entry: _Entry, source: str, limit: int, why: str) -> int | None:
        label = entry.label
        if isinstance(label, str):
            self.faults.append(
                Skipped(source, "bad-entry", f'{entry.place}: the label "{label}" is text, not an integer')
            )
        labels = label if isinstance(label, list | tuple) else [label]
        if wrong := [one for one in labels if isinstance(one, int) and not 0 <= one < limit]:
            reason = f"{entry.place}: label {wrong[0]} is out of range, since {why}"
            self.faults.append(Skipped(source, "label-out-of-range", reason))
        return label if isinstance(label, int) and not wrong else None

    def _check_repeat(self, entry: _Entry, source: str, part: Part) -> None:
        first, first_part = self._first[source]
        reason = f"{entry.place}: listed before, at {first.place}"
        if entry.label is not None and first.label is not None and entry.label != first.label:
            reason += f", with label {first.label} there and {entry.label} here"
        elif first_part is not part or (entry.label is None and not part.lines):
            # Joining datasets that overlap is a way to oversample, and an image may have several captions.
            self._first[source] = (entry, part)
            return
        self.faults.append(Skipped(source, "listed-twice", reason))

    def _add_file(self, entry: _Entry, source: str, label: int | None) -> None:
        try:
            status = os.stat(entry.path)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            cause = misreading(entry.path)
            kind = "bad-entry" if cause else "missing"
            self.faults.append(Skipped(source, kind, f"{entry.place}: {cause or 'no such file'}"))
        except OSError:
            # Still a sample, so that reading it reports why it cannot be read.
            self.records.append(Record(source, label, 0, 0))
        else:
            if stat.S_ISREG(status.st_mode):
                self.records.append(Record(source, label, status.st_size, status.st_mtime_ns))
            else:
                self.faults.append(Skipped(source, "bad-entry", f"{entry.place}: not a file"))
