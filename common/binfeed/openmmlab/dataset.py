"""Lists the dataset of an mmpretrain config, by building it with mmpretrain itself."""

import inspect
import os
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from binfeed.batches.format import Record, Skipped
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import warn
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import counted, printable, some_names
from binfeed.labels.dataset import Dataset
from binfeed.openmmlab.annotations import Line, misreading, read_lines
from binfeed.openmmlab.config import library_fault

if TYPE_CHECKING:
    from mmengine import Config

_PLACES = ("data_root", "data_prefix", "ann_file", "classes")


@dataclass(frozen=True)
class Part:
    """A dataset within any wrappers. `samples` are mmpretrain's, and `lines` those of a text `ann_file`."""

    samples: Sequence[Mapping[str, Any]]
    class_names: tuple[str, ...]
    prefix: str
    ann_file: str
    lines: Sequence[Line]


def build_parts(config: "Config", phase: str) -> list[Part]:
    """The datasets of a phase, in order. Lines that would stop mmpretrain are mended or left out."""
    key = f"{phase}_dataloader.dataset"
    with library_logs_hidden(), tempfile.TemporaryDirectory() as scratch:
        try:
            from mmengine import DefaultScope
            from mmpretrain.datasets import build_dataset

            settings = _dataset_settings(config, phase)
            builder = _Builder(Path(scratch))
            # Wrappers are mmengine's, and look up what they wrap in the default scope.
            with DefaultScope.overwrite_default_scope("mmpretrain"):
                builder.prepare(settings, key)
                return [builder.part(dataset) for dataset in _unwrapped(build_dataset(settings))]
        except BinfeedError:
            raise
        except Exception as error:
            raise BinfeedError(
                f"mmpretrain cannot build {key}: {library_fault(error)}. Correct the config or its data; "
                "relative paths start from the current folder."
            ) from error


def _dataset_settings(config: "Config", phase: str) -> dict[str, Any]:
    if config.get("default_scope") == "mmaction":
        raise BinfeedError("This is an mmaction2 config, of videos. Give an mmpretrain config.")
    phases = [name for name in ("train", "val", "test") if _loader(config, name).get("dataset")]
    if phase in phases:
        settings: dict[str, Any] = _loader(config, phase).to_dict()["dataset"]
        return settings
    if phases:
        way_out = f"Pass --phase {' or '.join(phases)}."
    elif "data" in config:
        way_out = "It has `data`, as configs of OpenMMLab 0.x do. Give a config for mmpretrain 1.x."
    else:
        way_out = "Give a config that has a dataset."
    raise BinfeedError(f"The config has no {phase}_dataloader.dataset. {way_out}")


def _loader(config: "Config", phase: str) -> Any:
    return config.get(f"{phase}_dataloader") or {}


def _unwrapped(dataset: Any) -> Iterator[Any]:
    """Leaves out a wrapper's repeats. KFoldDataset holds its fold alone."""
    inner = getattr(dataset, "datasets", None) or [getattr(dataset, "dataset", None)]
    if isinstance(inner, list | tuple) and all(hasattr(part, "metainfo") for part in inner):
        for part in inner:
            yield from _unwrapped(part)
    else:
        yield dataset


class _Builder:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._lists: dict[str, tuple[str, list[Line]]] = {}  # by the file that mmpretrain is given

    def prepare(self, settings: dict[str, Any], key: str) -> None:
        """Change `settings` so that building reads the listing, and does nothing else."""
        from mmpretrain.datasets import CIFAR10, MNIST, CustomDataset
        from mmpretrain.registry import DATASETS

        if isinstance(settings.get("dataset"), dict):
            self.prepare(settings["dataset"], f"{key}.dataset")
        for index, inner in enumerate(settings.get("datasets") or ()):
            if isinstance(inner, dict):
                self.prepare(inner, f"{key}.datasets.{index}")
        kind = settings.get("type")
        cls = DATASETS.get(kind) if isinstance(kind, str) else kind
        if cls is None:
            raise BinfeedError(
                f"{key}.type is {printable(kind)}, which mmpretrain does not know. "
                "Check the spelling, or name the module that registers it in custom_imports. "
                "Its caption, retrieval and VQA datasets need: pip install 'mmpretrain[multimodal]'"
            )
        _refuse_remote([settings.get(place) for place in _PLACES], key)
        if "pipeline" in settings:
            settings["pipeline"] = []
        if "download" in settings or "download" in inspect.signature(cls).parameters:
            settings["download"] = False
        if isinstance(cls, type) and issubclass(cls, CIFAR10 | MNIST):
            raise BinfeedError(
                f"{key} is {cls.__name__}, which keeps its images in arrays, so there are no image files "
                "to check. Give a config whose dataset loads images from files."
            )
        if getattr(cls, "load_data_list", None) is CustomDataset.load_data_list:
            self._prepare_listing(settings, cls, key)

    def _prepare_listing(self, settings: dict[str, Any], cls: Any, key: str) -> None:
        from mmpretrain.datasets import build_dataset

        if not _accepts(cls, "lazy_init", "ann_file"):
            return
        unread = build_dataset({**settings, "lazy_init": True})
        if not os.path.isdir(unread.img_prefix or "."):
            raise BinfeedError(
                f"The images of {key} should be in {printable(unread.img_prefix)}, which is not a folder. "
                f"Run from the folder that the config expects, or pass --cfg-options {key}.data_root=PATH."
            )
        if not unread.ann_file:
            return
        given = str(unread.ann_file)
        lines = read_lines(Path(given), labelled=unread.with_label)
        if any(line.fault for line in lines):
            given = settings["ann_file"] = str(self._scratch / f"{len(self._lists)}.txt")
            Path(given).write_text("".join(f"{line.entry}\n" for line in lines if line.entry), "utf-8")
        self._lists[given] = (str(unread.ann_file), lines)

    def part(self, dataset: Any) -> Part:
        _warn_of_empty_classes(dataset)
        # With no pipeline an item is its description, and MultiTaskDataset has no other way to ask.
        describe = getattr(dataset, "get_data_info", None) or dataset.__getitem__
        samples = [describe(index) for index in range(len(dataset))]
        classes = getattr(dataset, "metainfo", {}).get("classes") or ()
        prefix = getattr(dataset, "data_prefix", None) or ""
        ann_file, lines = self._lists.get(str(getattr(dataset, "ann_file", "")), ("", []))
        return Part(
            samples,
            () if isinstance(classes, str) else tuple(map(str, classes)),
            str(prefix.get("img_path", "") if isinstance(prefix, Mapping) else prefix),
            ann_file,
            lines,
        )


def _warn_of_empty_classes(dataset: Any) -> None:
    """mmpretrain numbers every folder, even `.ipynb_checkpoints`."""

    def has_images(folder: str) -> bool:
        walk = os.walk(os.path.join(dataset.img_prefix, folder), followlinks=True)
        return any(dataset.is_valid_file(name) for _, _, names in walk for name in names)

    if empty := [folder for folder in getattr(dataset, "folder_to_idx", ()) if not has_images(folder)]:
        warn(
            f"mmpretrain finds no images in {counted(len(empty), 'folder')}, yet gives each a label, which "
            f"shifts the later ones: {some_names(empty)}."
        )


def _accepts(cls: Any, *names: str) -> bool:
    parameters = inspect.signature(cls).parameters
    return set(names) <= set(parameters) or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _refuse_remote(places: Sequence[object], key: str) -> None:
    for place in places:
        if isinstance(place, dict):
            _refuse_remote(list(place.values()), key)
        elif isinstance(place, str) and "://" in place:
            raise BinfeedError(
                f"{key} reads from {printable(place)}, and binfeed checks only local files. "
                "Mount or copy the data, and point the config at it with --cfg-options."
            )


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
