"""What the packed sources share: a file or a folder of shards, the choice of a split, and their labels."""

import os
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from binfeed.batches.format import Record, Skipped
from binfeed.core.doubts import doubt
from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.core.execution.cluster.node_requirements import spot_checks
from binfeed.core.execution.resources import gc_paused
from binfeed.core.progress import note
from binfeed.core.text import counted, printable, reason_table, shell_word, some_names
from binfeed.data.images.source import ImageFiles
from binfeed.data.labels.columns import Entries
from binfeed.data.labels.dataset import Dataset
from binfeed.data.labels.folders import SPLIT, split_rank
from binfeed.data.labels.listed import label_files
from binfeed.data.labels.tree import IMAGE_SUFFIXES, FileTree, is_hidden, walk_files
from binfeed.data.sources.options import LABEL_FLAGS
from binfeed.data.sources.source import Checks

_DOWNLOAD_AGAIN = "Download or copy the broken files again."
_GLANCE_FOLDERS = 2000
_NUMBERING = re.compile(r"[-_./]?(\d{5,}[^/]*|\d+)$")
_COUNTER = re.compile(r"(.*\D|)(\d{1,6})(\D*)")
_HUB_NUMBERING = re.compile(r"(.*)-\d{5}-of-(\d{5})")


class Shard(Protocol):
    """One file of many samples. It can be pickled, and is read from several threads at once."""

    def read(self, place: int, size: int) -> bytes:
        """Read the `size` bytes of the sample at `place`. Raises BrokenSampleError."""


@dataclass(frozen=True)
class Shards:
    """A `Container` of shards. `places` give each source's shard, and its place there."""

    places: Mapping[str, tuple[Shard, int]]

    def read(self, record: Record) -> bytes:
        if record.source not in self.places:
            raise BrokenSampleError("missing", "missing")
        shard, place = self.places[record.source]
        return shard.read(place, record.size)


class Contents(NamedTuple):
    """What the shards hold. `entries` are their own labels, if they have any and no list replaces them."""

    files: FileTree
    store: Shards
    entries: Entries | None


class PackedImages(ImageFiles):
    """A file of images, or a folder that holds such files and no loose image.

    With several shards, a sample's name may begin with its shard's. No such name is ever used as a path.
    """

    honours = (*LABEL_FLAGS, "--split")
    shard_suffixes: ClassVar[tuple[str, ...]]

    def claims(self) -> bool:
        if not os.path.isdir(self.path):
            return self.path.name.lower().endswith(self.shard_suffixes) and os.path.isfile(self.path)
        folders, found = [str(self.path)], False
        for count, folder in enumerate(folders):
            with suppress(OSError), os.scandir(folder) as entries:  # listing it will report the error
                for entry in (entry for entry in entries if not is_hidden(entry.name)):
                    if entry.is_dir():
                        folders.append(entry.path)
                    elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                        return False
                    found |= entry.name.lower().endswith(self.shard_suffixes)
            if count == _GLANCE_FOLDERS:
                return False
        return found

    @abstractmethod
    def read_contents(self, shards: FileTree, split: str | None) -> Contents:
        """List the samples in the `shards`. `split` is --split, unless that has chosen among the shards."""

    @cached_property
    def _shards(self) -> tuple[FileTree, str | None]:
        split = self.options.split
        if not os.path.isdir(self.path):
            status = self.path.stat()
            file = Record(self.path.name, None, status.st_size, status.st_mtime_ns)
            return FileTree(self.path.parent, [file], (), {}, demo=False), split
        tree = walk_files(self.path, self.shard_suffixes, "shard")
        series: dict[str, list[Record]] = {}
        for file in tree.files:
            series.setdefault(_series_name(_stem(file)), []).append(file)
        if _are_splits(series) or (
            split and len(series) > 1 and any(is_named(name, split) for name in series)
        ):
            chosen = series[_choose_split(self.path, list(series), split)]
            ignored = {**tree.ignored, "unchosen shard": len(tree.files) - len(chosen)}
            tree, split = replace(tree, files=chosen, ignored=ignored), None
        elif len(series) > 1:
            note(f"These are read as one dataset: {some_names(list(series), 8)}. --split NAME takes one.")
        stems: dict[str, Record] = {}
        for file in tree.files:
            if (first := stems.setdefault(_stem(file), file)) is not file:
                raise BinfeedError(
                    f"{printable(self.path)} holds both {printable(first.source)} and "
                    f"{printable(file.source)}, so their samples may count twice. Move one away, or rename "
                    "it if they differ."
                )
        return tree, split

    @cached_property
    def damaged(self) -> list[Skipped]:
        """The shards that `read_contents` could not list to their end. Only checking goes on past them."""
        return []

    def refuse_damaged(self, *, found_images: bool) -> None:
        if self.damaged and not (self.only_checking and found_images):
            table = reason_table([(shard.source, shard.reason) for shard in self.damaged])
            count = counted(len(self.damaged), "file")
            is_damage = any(shard.kind != "too-large" for shard in self.damaged)
            way_out = f"\n{_DOWNLOAD_AGAIN}" if is_damage else ""  # the other reasons name their own
            raise BinfeedError(f"{count} cannot be read:\n{table}{way_out}")

    @cached_property
    def _contents(self) -> Contents:
        shards, split = self._shards
        return self.read_contents(shards, None if self.label_split else split)

    def find_files(self) -> FileTree:
        return self._contents.files

    @property
    def store(self) -> Shards:
        return self._contents.store

    def spot_paths(self) -> Sequence[Path]:
        shards = self._shards[0]
        return [shards.root / file.source for file in spot_checks(shards.files)]

    @gc_paused()
    def list_samples(self) -> Dataset:
        files, entries = self.files, self._contents.entries
        if os.path.isdir(self.path):
            for finding in _absent_shards([_stem(file) for file in self._shards[0].files]):
                doubt("missing-shards", f"The dataset {finding}.", "Download the whole split")
        if entries and entries.labels and not entries.faults and set(entries.labels) <= {"", "-1"}:
            note(f"The labels in {printable(self.path)} are withheld: each is empty or -1.")
            entries = replace(entries, labels=None)
        labelling = self.options.labelling
        if not labelling.labels:
            labelling = replace(labelling, file_column=None)  # it has chosen the pictures already
        return label_files(files, labelling, entries, self.label_split)

    def checks(self) -> Checks:
        checks = super().checks()
        if not self.damaged:
            return checks
        root = self._shards[0].root  # a finding's source lies under the dataset's root, unless it is absolute
        place = Path() if checks.dataset.root == root else root.absolute()
        faults = [shard._replace(source=str(place / shard.source)) for shard in self.damaged]
        dataset = replace(checks.dataset, faults=[*faults, *checks.dataset.faults])
        return replace(checks, dataset=dataset, way_out=_DOWNLOAD_AGAIN)


def _absent_shards(stems: Sequence[str]) -> Iterator[str]:
    """Say what the shards' names show to be absent. Only the Hub's names tell which shard is the last."""
    stated = Counter(match.groups() for stem in stems if (match := _HUB_NUMBERING.match(stem)))
    for (name, total), count in stated.items():
        if count != int(total):
            yield f"has {counted(count, 'shard')} of {printable(name)}, whose names count {int(total):,}"
    series: dict[tuple[str, str], dict[int, str]] = {}
    for stem in stems:
        if not _HUB_NUMBERING.match(stem) and (match := _COUNTER.fullmatch(stem)):
            series.setdefault((match[1], match[3]), {})[int(match[2])] = match[2]
    for (before, after), numbers in series.items():
        low, high = min(numbers), max(numbers)
        first = numbers[low]
        # Unlike years and sizes, shards count from 0 or 1, have leading zeros, or fill most of their range.
        if (first == "1" or first.startswith("0")) and (len(numbers) > 1 or len(first) > 2):  # unlike VOC07
            low = 1
        elif 2 * len(numbers) <= high - low + 1:
            continue
        absent = [number for number in range(low, high) if number not in numbers]
        if names := [f"{before}{number:0{len(first)}}{after}" for number in absent]:
            yield f"lacks {counted(len(names), 'shard')}: {some_names(names)}"


def is_named(name: str, split: str) -> bool:
    """Whether the split is a word of the name. val is also valid and validation."""
    word = "val(id(ation)?)?" if split == "val" else re.escape(split)
    return re.search(rf"(?<![^\W_]){word}(?![^\W_])", name, re.IGNORECASE) is not None


def _split_word(name: str) -> str:
    return next((word for word in re.split(r"[\W_]", name) if SPLIT.fullmatch(word)), "")


def _stem(shard: Record) -> str:
    return re.sub(r"\.(tar\.gz|\w+)$", "", shard.source, flags=re.IGNORECASE)


def _series_name(stem: str) -> str:
    """Take a shard's numbering off its name, but keep a split that follows it, as in 00000-train."""
    name = _NUMBERING.sub("", stem)
    split = _split_word(stem[len(name) :].lstrip("-_./0123456789")).rstrip("0123456789")
    return "-".join(filter(None, (name, split)))


def _are_splits(series: Mapping[str, Sequence[Record]]) -> bool:
    """Whether these series of shards may not be joined, unlike a.tar and b.tar."""
    firsts = [files[0].source for files in series.values()]
    return len(series) > 1 and (
        any(_split_word(name) or _HUB_NUMBERING.search(name) for name in firsts)
        or len(set(map(os.path.dirname, firsts))) > 1
    )


def _choose_split(folder: Path, series: Sequence[str], split: str | None) -> str:
    shared = len(re.sub(r"[^\W_]*$", "", os.path.commonprefix(series)))  # noqa: RUF071  # of words, not folders
    names = {
        name[shared:] or ".": name for name in sorted(series, key=lambda one: split_rank(_split_word(one)))
    }
    if split in names:
        return names[split]
    found = [short for short, name in names.items() if split and is_named(name, split)]
    if len(found) == 1:
        return names[found[0]]
    fault = "mixes splits" if found or not split else f"has no split {printable(split)}, but"
    raise BinfeedError(
        f"{printable(folder)} {fault}: {some_names(found or list(names), 8)}. "
        f"Choose one, as with --split {shell_word((found or list(names))[0])}"
    )
