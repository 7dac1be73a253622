"""Lists and labels the videos of an mmaction2 config, in mmaction2's order, or those of a folder."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from binfeed.batches.format import Record
from binfeed.core.doubts import DoubtError, unsettled
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import counted, printable
from binfeed.data.labels.classes import Classes, Numbering
from binfeed.data.labels.columns import Entries
from binfeed.data.labels.dataset import BAD_ENTRY, Dataset, Fault, LabelRange, RecordCollector, stat_record
from binfeed.data.labels.folders import (
    class_folders,
    label_by_folders,
    labels_from_folders,
    require_one_split,
)
from binfeed.data.labels.index import index_labels
from binfeed.data.labels.listed import leave_out_unlisted
from binfeed.data.labels.listing import BY_FOLDERS, Labelling
from binfeed.data.labels.table import THOUSANDS, is_number, whole_number
from binfeed.data.labels.tree import IMAGE_SUFFIXES, FileTree, walk_files
from binfeed.data.video.entries import VIDEO_SUFFIXES, DiskMatcher, read_video_entries
from binfeed.recipes.openmmlab.config import import_custom_modules, library_errors, require_mmaction
from binfeed.recipes.openmmlab.video_config import FRAMES, VIDEOS, MisplacedError, VideoConfig

NO_LABEL = -1

_MOST_FRAMES = 2**31 - 1  # mmaction2 holds their indices as int32
_COUNTS = {"offset": ("offset", 0), "total_frames": ("frame count", 1)}  # in words, and the least
_BETWEEN_LABELS = re.compile(r"[\s,;|\[\]]+")
_OTHER_TASKS = {"keypoint", "audio_path", "gt_bboxes", "timestamp", "text", "annotations"}


@dataclass(frozen=True)
class VideoDataset:
    """A listed dataset, with the dict that mmaction2 hands to the pipeline for each source.

    A source is a path under the dataset's root, and with `with_offset` is `folder#offset+frames`.
    With `multi_class`, an info's label is a list, and its record has no label.
    """

    dataset: Dataset
    infos: Mapping[str, dict[str, Any]]


class _Sample(NamedTuple):
    """One entry of a list. `name` is its path under its own prefix, and `labels` are as they are written."""

    place: str
    name: str
    info: dict[str, Any]
    labels: Sequence[str]
    malformed: Fault | None = None
    listed_in: Entries | None = None


def list_video_folder(root: Path, labelling: Labelling = BY_FOLDERS) -> VideoDataset:
    """List a folder of videos. `labelling.labels` is read as a config's ann_file is."""
    if labelling.labels is not None:
        part = {"type": VIDEOS, "ann_file": str(labelling.labels), "prefix": str(root), "modality": "RGB"}
        plain = {**part, "start_index": 0, "multi_class": False, "indices": None}
        videos = _listed([plain], list(_listed_samples(plain, labelling)), labelling, None)
        unlisted = [video.source for video in _walk(plain).files if video.source not in videos.infos]
        leave_out_unlisted(unlisted, "video", labelling)
        return videos
    labelling.refuse_columns()
    numbering, tree = Numbering.of(labelling), walk_files(root, VIDEO_SUFFIXES, "video")
    dataset = tree.unlabelled()
    if _has_class_folders([video.source for video in tree.files], numbering):
        with _labels_optional(numbering):
            dataset = label_by_folders(tree, _for_folders(tree, numbering, None))
    return VideoDataset(dataset, {})


def list_videos(config: VideoConfig, labelling: Labelling = BY_FOLDERS) -> VideoDataset:
    """List the config's ann_file, with every option of `labelling` but its list.

    Faults of single entries are in the result. Those of a whole list are raised.
    """
    samples = []
    for part in config.parts:
        within = f" of {os.path.basename(part['ann_file'])}" if len(config.parts) > 1 else ""
        if "settings" in part:
            labelling.refuse_columns("the config's own type of dataset reads its list")
        found = _custom_samples(config, part) if "settings" in part else _listed_samples(part, labelling)
        for index, sample in enumerate(found):
            if config.generation == "1.x":
                sample.info.setdefault("sample_idx", index)
            samples.append(sample._replace(place=sample.place + within))
    return _listed(config.parts, samples, labelling, config.num_classes)


def _listed(
    parts: Sequence[Mapping[str, Any]],
    samples: Sequence[_Sample],
    labelling: Labelling,
    num_classes: int | None,
) -> VideoDataset:
    if not samples:
        raise BinfeedError(f"{printable(parts[0]['ann_file'])} gives no samples. Check the list.")
    prefixes = [os.path.abspath(part["prefix"]) for part in parts]
    root = parts[0]["prefix"] if len(set(prefixes)) == 1 else os.path.commonpath(prefixes)
    numbering = Numbering.of(labelling)
    class_names, labels = _sample_labels(parts, samples, numbering, num_classes)
    if len(parts) == 1 and not labelling.where:
        require_one_split((sample.name for sample in samples), class_names)
    stat_once = cache(stat_record)  # clips share a folder
    listed = RecordCollector()
    infos: dict[str, dict[str, Any]] = {}
    for (place, _, info, _, malformed, _), found in zip(samples, labels, strict=True):
        path = info.get("frame_dir") or info.get("filename") or ""
        source = os.path.abspath(path).removeprefix(os.path.join(os.path.abspath(root), "")) if path else ""
        source += f"#{info['offset']}+{info['total_frames']}" if "offset" in info else ""
        numbers = [label for label in found if isinstance(label, int)]
        label: int | Fault | None = next((label for label in found if isinstance(label, Fault)), None)
        if numbers and isinstance(info["label"], list):
            info["label"] = numbers
        elif numbers:
            label = info["label"] = numbers[0]
        listed.add(place, source, stat_once(path, "", frames="frame_dir" in info), label, malformed=malformed)
        if source in listed:
            infos.setdefault(source, info)
    if not (used := [record.class_label for record in listed.records if record.class_label is not None]):
        class_names = ()
    elif not class_names:
        class_names = tuple(map(str, range(num_classes or 1 + max(used))))
    elif num_classes and len(class_names) < num_classes and numbering.is_auto:
        unsettled(
            f"The labels number {counted(len(class_names), 'class', 'classes')} from 0, and the model has "
            f"{num_classes:,}. Give the model's order as --class-map FILE, or pass --class-map folders if "
            "these are its first classes."
        )
    dataset = Dataset(Path(root), listed.records, class_names, {}, demo=False, faults=listed.faults)
    return VideoDataset(dataset, infos)


def _sample_labels(
    parts: Sequence[Mapping[str, Any]],
    samples: Sequence[_Sample],
    numbering: Numbering,
    num_classes: int | None,
) -> tuple[tuple[str, ...], list[list[int | Fault | None]]]:
    """Give the names of the classes, unless they are only numbers, and the labels of each sample."""
    names = [sample.name for sample in samples]
    given = [[text for text in sample.labels if whole_number(text) != NO_LABEL] for sample in samples]
    texts = [text for its_texts in given for text in its_texts]
    # Lists that are joined have a root each, and a custom type keeps its files as it likes.
    may_walk = len(parts) == 1 and "settings" not in parts[0] and _has_class_folders(names, numbering)
    counts = list(map(len, given))
    if any(sample.labels for sample in samples):
        by_number = all(is_number(text) or not text for text in set(texts))
        sources = [name for name, count in zip(names, counts, strict=True) for _ in range(count)]
        everything = [one.source for one in _walk(parts[0]).files] if may_walk and not by_number else names
        path = Path(parts[0]["ann_file"])
        lists = {id(each): each for sample in samples if (each := sample.listed_in)}.values()
        own, *others = {tuple(each.own_classes) for each in lists} or {()}
        if others:
            raise BinfeedError("The config's lists have different columns of classes. Give them the same.")
        unchosen = {text for each in lists for text in each.unchosen}
        class_names, labels = index_labels(
            path,
            texts,
            sources,
            class_folders(everything),
            numbering,
            own_classes=own,
            unchosen=unchosen,
            is_unicode=all(each.is_unicode for each in lists),
        )
        class_names = (
            () if by_number and not (own or isinstance(numbering.class_map, Classes)) else class_names
        )
    else:
        class_names, labels, counts = (), [None] * len(samples), [1] * len(samples)
        if may_walk and not parts[0]["multi_class"]:
            with _labels_optional(numbering):
                tree = _walk(parts[0])
                numbering = _for_folders(tree, numbering, num_classes)
                class_names, labels = labels_from_folders(tree, names, numbering)
    allowed = LabelRange(num_classes, f"num_classes is {num_classes:,}") if num_classes else LabelRange()
    offset = numbering.offset
    checked = (allowed.check(one - offset, offset) if isinstance(one, int) else one for one in labels)
    return class_names, [list(islice(checked, count)) for count in counts]


def _has_class_folders(names: Sequence[str], numbering: Numbering) -> bool:
    """Whether folders may give the labels: they were asked for, or every video is in one."""
    in_folder = ["/" in name and not name.startswith(("/", "../")) for name in names]
    return all(in_folder) and bool(names) if numbering.is_auto else any(in_folder)


def _for_folders(tree: FileTree, numbering: Numbering, num_classes: int | None) -> Numbering:
    """Give the folders' numbering. Too few or too many to be classes are refused, unless they are named."""
    folders = class_folders(video.source for video in tree.files)
    numbering, count = numbering.for_names(folders), len(folders)
    if numbering.is_auto and not 1 < count <= (num_classes or count):
        model = f", and the model has {num_classes:,} classes" if num_classes else ""
        raise BinfeedError(
            f"{printable(tree.root)} has videos in {counted(count, 'folder')}{model}. "
            "If folders are classes here, pass --class-map."
        )
    return numbering


@contextmanager
def _labels_optional(numbering: Numbering) -> Iterator[None]:
    """Go on without labels if the folders are not classes, unless an option asked for labels."""
    try:
        yield
    except BinfeedError as error:
        if isinstance(error, DoubtError) or not numbering.is_auto or numbering.offset:
            raise
        note(f"The videos get no labels from their folders. {error}")


def _walk(part: Mapping[str, Any]) -> FileTree:
    """Find every video or folder of frames under the prefix, whether the list names it or not."""
    if part["type"] != FRAMES:
        return walk_files(Path(part["prefix"]), VIDEO_SUFFIXES, "video")
    tree = walk_files(Path(part["prefix"]), IMAGE_SUFFIXES, "video")
    folders = dict.fromkeys(frame.source.rpartition("/")[0] for frame in tree.files)
    return replace(tree, files=[Record(folder, None, 0, 0) for folder in folders if folder])


def _require_list(part: Mapping[str, Any]) -> None:
    if not part["ann_file"]:
        raise MisplacedError(
            "The config's dataset has no ann_file. ", "Give the list of videos with --ann-file."
        )
    if not os.path.exists(part["ann_file"]):
        raise MisplacedError(
            f"The list of videos, {printable(part['ann_file'])}, does not exist. Relative paths start from "
            "the current folder. ",
            "Name yours with --ann-file, and the folder of its videos with --data-root.",
        )


def _listed_samples(part: Mapping[str, Any], labelling: Labelling) -> Iterator[_Sample]:
    """Read the samples of a VideoDataset or a RawframeDataset."""
    _require_list(part)
    if not os.path.isdir(part["prefix"] or "."):
        raise MisplacedError(
            f"{printable(part['prefix'])} is not a folder. ",
            "Give the one that the list's paths start from with --data-root.",
        )
    if part["indices"] is not None:
        labelling = replace(labelling, needs_every_file=False)
    entries, matcher = read_video_entries(part, labelling), DiskMatcher(part)
    rows = _chosen_rows(len(entries.names), part["indices"])
    shared = {key: part[key] for key in ("modality", "start_index", "filename_tmpl") if key in part}
    for row in rows:
        line, name = entries.lines[row], next(iter(matcher.matches(entries.names[row])), entries.names[row])
        path = name and os.path.join(part["prefix"], name)
        info: dict[str, Any] = {"frame_dir" if entries.counts else "filename": path}
        causes = [] if name else ["has no file name"]
        labels = [] if entries.labels is None else [entries.labels[row]]
        words = [word for text in labels for word in _BETWEEN_LABELS.split(text) if word]
        if part["multi_class"]:
            labels = words
        elif labels and " " in labels[0] and all(map(is_number, words)):
            settings = "multi_class=True" + (" or with_offset=True" if len(entries.counts) == 1 else "")
            causes.append(
                f"has {len(entries.counts) + len(words)} numbers after its name, which needs {settings}"
            )
        elif labels == [""]:
            causes.append(f"has no label, though the others have; write {NO_LABEL} for none")
        for key, cells in entries.counts.items():
            (what, least), cell = _COUNTS[key], cells[row]
            info[key] = value = None if THOUSANDS.fullmatch(cell) else whole_number(cell)
            if value is None or not least <= value <= _MOST_FRAMES:
                wrong = f"the {what} {cell} is not a whole number from {least} to {_MOST_FRAMES:,}"
                causes.append(wrong if cell else f"has no {what}")
                info[key] = 0
        info |= {"label": [] if part["multi_class"] else NO_LABEL, **shared}
        malformed = entries.faults.get(line) or (Fault(BAD_ENTRY, causes[0]) if causes else None)
        under_prefix = os.path.relpath(path, part["prefix"] or ".") if path else ""
        yield _Sample(f"{entries.unit} {line:,}", under_prefix, info, labels, malformed, entries)


def _chosen_rows(count: int, indices: Any) -> Sequence[int]:
    """Apply a dataset's `indices`: the first N, the last N if it is negative, or those that it lists."""
    rows = range(count)
    if indices is None or isinstance(indices, int):
        return rows[indices:] if indices and indices < 0 else rows[:indices]
    try:
        return [rows[index] for index in indices]
    except (IndexError, TypeError) as error:
        raise BinfeedError(
            f"The dataset's indices do not fit its list of {count:,} videos. Correct them."
        ) from error


def _custom_samples(config: VideoConfig, part: Mapping[str, Any]) -> Iterator[_Sample]:
    _require_list(part)
    for number, info in enumerate(_infos_of_custom_type(config, part["settings"]), 1):
        label = info.setdefault("label", NO_LABEL)
        labels = label if isinstance(label, list) else [label]
        texts = [str(int(one)) for one in labels] if all(isinstance(one, int) for one in labels) else []
        yield _Sample(f"sample {number:,}", "", info, texts)


def _infos_of_custom_type(config: VideoConfig, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Have mmaction2 build a dataset whose type comes from custom_imports."""
    kind = printable(settings["type"])
    require_mmaction(f"A {kind}")
    with library_logs_hidden():
        import_custom_modules(config.custom_imports)
        with library_errors(f"mmaction2 cannot build the {kind}", "Correct the config or its data."):
            from mmaction.registry import DATASETS

            dataset = DATASETS.build(dict(settings))
            infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    for info in infos:
        if _OTHER_TASKS & info.keys() or not (info.get("filename") or info.get("frame_dir")):
            raise BinfeedError(
                f"A {kind}'s samples are not plain videos or folders of frames. "
                "Give a config for action recognition from RGB or flow."
            )
        if getattr(dataset, "multi_class", False):
            info["label"] = [index for index, is_set in enumerate(info["label"]) if is_set]
        elif hasattr(info.get("label"), "tolist"):
            info["label"] = info["label"].tolist()
    return infos
