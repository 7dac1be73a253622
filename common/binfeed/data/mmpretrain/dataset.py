"""Lists the dataset of an mmpretrain config, by building it with mmpretrain itself."""

import inspect
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from binfeed.batches.format import Skipped
from binfeed.core.doubts import doubt
from binfeed.core.errors import MISSING, BinfeedError
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import counted, printable, some_names
from binfeed.data.labels.dataset import BAD_ENTRY, Dataset, Fault, LabelRange, RecordCollector, stat_record
from binfeed.data.mmpretrain.annotations import CheckedLine, check_lines, misreading
from binfeed.recipes.openmmlab.config import PHASES, Config, library_errors, type_name, without_multimodal

_PLACES = ("data_root", "data_prefix", "ann_file", "classes")


@dataclass(frozen=True)
class Part:
    """A dataset within any wrappers. `samples` are mmpretrain's, and `lines` those of a text `ann_file`."""

    samples: Sequence[Mapping[str, Any]]
    class_names: tuple[str, ...]
    prefix: str
    ann_file: str
    lines: Sequence[CheckedLine]


def build_parts(config: Config, phase: str) -> list[Part]:
    """Build the datasets of a phase, in order. Lines that would stop mmpretrain are mended or left out."""
    key = f"{phase}_dataloader.dataset"
    way_out = "Correct the config or its data; relative paths start from the current folder."
    with (
        library_logs_hidden(),
        tempfile.TemporaryDirectory() as scratch,
        library_errors(f"mmpretrain cannot build {key}", way_out),
    ):
        without_multimodal("mmpretrain")
        from mmengine import DefaultScope
        from mmpretrain.datasets import build_dataset

        settings = _dataset_settings(config, phase)
        builder = _Builder(Path(scratch))
        # Wrappers are mmengine's, and look up what they wrap in the default scope.
        with DefaultScope.overwrite_default_scope("mmpretrain"):
            builder.prepare(settings, key)
            return [builder.part(dataset) for dataset in _unwrapped(build_dataset(settings))]


def _dataset_settings(config: Config, phase: str) -> dict[str, Any]:
    if config.get("default_scope") == "mmaction":
        raise BinfeedError("This is an mmaction2 config, of videos. Give an mmpretrain config.")
    phases = [name for name in PHASES if (config.get(f"{name}_dataloader") or {}).get("dataset")]
    if phase in phases:
        settings: dict[str, Any] = config[f"{phase}_dataloader"].to_dict()["dataset"]
        return settings
    if phases:
        way_out = f"Pass --phase {' or '.join(phases)}."
    elif "data" in config:
        way_out = "It has `data`, as configs of OpenMMLab 0.x do. Give a config for mmpretrain 1.x."
    else:
        way_out = "Give a config that has a dataset."
    raise BinfeedError(f"The config has no {phase}_dataloader.dataset. {way_out}")


def _unwrapped(dataset: Any) -> Iterator[Any]:
    """Yield the datasets inside any wrappers, without their repeats. KFoldDataset holds its fold alone."""
    inner = getattr(dataset, "datasets", None) or [getattr(dataset, "dataset", None)]
    if isinstance(inner, list | tuple) and all(hasattr(part, "metainfo") for part in inner):
        for part in inner:
            yield from _unwrapped(part)
    else:
        yield dataset


class _Builder:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._lists: dict[str, tuple[str, list[CheckedLine]]] = {}  # by the file that mmpretrain is given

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
        lines = check_lines(Path(given), labelled=unread.with_label)
        if any(line.fault for line in lines):
            given = settings["ann_file"] = str(self._scratch / f"{len(self._lists)}.txt")
            Path(given).write_text("".join(f"{line.entry}\n" for line in lines if line.entry), "utf-8")
        self._lists[given] = (str(unread.ann_file), lines)

    def part(self, dataset: Any) -> Part:
        _require_no_empty_class(dataset)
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


def _require_no_empty_class(dataset: Any) -> None:
    """Doubt an empty folder before a class. mmpretrain numbers every folder, even `.ipynb_checkpoints`."""

    def has_images(folder: str) -> bool:
        walk = os.walk(os.path.join(dataset.img_prefix, folder), followlinks=True)
        return any(dataset.is_valid_file(name) for _, _, names in walk for name in names)

    filled = {folder: has_images(folder) for folder in getattr(dataset, "folder_to_idx", ())}
    up_to_last_class = dropwhile(lambda folder: not filled[folder], reversed(filled))
    if empty := sorted(folder for folder in up_to_last_class if not filled[folder]):
        doubt(
            "empty-class-folder",
            f"mmpretrain finds no images in {counted(len(empty), 'folder')}, yet gives each a label, which "
            f"shifts the later ones: {some_names(empty)}.",
            "Move out those that are no class",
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


class _Entry(NamedTuple):
    path: str
    label: Any
    place: str


def list_mmpretrain(config: Config, phase: str) -> Dataset:
    """List the files of a phase's dataset, each once. `root / source` is mmpretrain's path.

    A record has a label only if mmpretrain gives it a single one, and that is in range.
    """
    parts = build_parts(config, phase)
    entries = [list(_entries(part, phase)) for part in parts]
    if not any(entries):
        raise BinfeedError(f"{phase}_dataloader.dataset has no samples. Check its annotation file.")
    root, head_classes = _common_root(parts, entries), _head_classes(config)
    listed = RecordCollector()
    for part, its_entries in zip(parts, entries, strict=True):
        _add_part(listed, part, its_entries, root, _label_range(len(part.class_names), head_classes))
    records = listed.records
    class_names = max((part.class_names for part in parts), key=len)
    class_count = 1 + max((each.class_label for each in records if each.class_label is not None), default=-1)
    class_names += tuple(map(str, range(len(class_names), class_count)))
    faults = list(dict.fromkeys(listed.faults))  # joined datasets may share a list
    return Dataset(Path(root), records, class_names, {}, demo=False, faults=faults)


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
    """Write a path as pathlib does, which is too slow to ask about each of a million paths."""
    return Path(path).as_posix() if "//" in path or "./" in path or path.endswith(("/", ".")) else path


def _common_root(parts: Sequence[Part], entries: Sequence[Sequence[_Entry]]) -> str:
    """Find the folder that all prefixes share, ready for a name to be added. A path outside is absolute."""
    try:
        root = os.path.join(os.path.commonpath([part.prefix for part in parts]), "")
    except ValueError:  # some are absolute and some relative
        return ""
    paths = (entry.path for its_entries in entries for entry in its_entries)
    return root if all(path.startswith((root, "/")) for path in paths) else ""


def _head_classes(config: Config) -> int | None:
    """Give an ImageClassifier's number of classes. A head with one output may stand for two."""
    model = config.get("model") or {}
    if not type_name(model).endswith("ImageClassifier"):
        return None
    count = (model.get("head") or {}).get("num_classes")
    return count if isinstance(count, int) and count > 1 else None


def _label_range(named: int, head_classes: int | None) -> LabelRange:
    if head_classes and (not named or head_classes < named):
        return LabelRange(head_classes, f"model.head.num_classes is {head_classes:,}")
    return (
        LabelRange(named, f"the dataset has {counted(named, 'class', 'classes')}") if named else LabelRange()
    )


def _add_part(
    listed: RecordCollector, part: Part, entries: Sequence[_Entry], root: str, allowed: LabelRange
) -> None:
    listed.faults += [
        Skipped(f"{os.path.abspath(part.ann_file)}:{number}", BAD_ENTRY, f"line {number}: {fault}")
        for number, _, _, fault in part.lines
        if fault
    ]
    seen = set()
    for path, label, place in entries:
        source = path.removeprefix(root) or "."
        file = stat_record(path, source)
        if isinstance(file, Fault) and file.kind == MISSING and (cause := misreading(path)):
            file = Fault(BAD_ENTRY, cause)
        # Joining datasets that overlap is a way to oversample, and an image may have several captions.
        may_repeat = source not in seen or (label is None and not part.lines)
        listed.add(place, source, file, _checked_label(label, allowed), may_repeat=may_repeat)
        seen.add(source)


def _checked_label(label: object, allowed: LabelRange) -> int | Fault | None:
    """Give a sample's single label, or the fault of any of its labels."""
    if isinstance(label, str):
        return Fault(BAD_ENTRY, f'the label "{label}" is text, not an integer')
    if isinstance(label, list | tuple):
        checked = (allowed.check(one) for one in label if isinstance(one, int))
        return next((fault for fault in checked if isinstance(fault, Fault)), None)
    return allowed.check(label) if isinstance(label, int) else None
