"""Lists the videos of an mmaction2 config, in mmaction2's order."""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from binfeed.batches.format import Record, Skipped
from binfeed.core.errors import BinfeedError
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import printable
from binfeed.labels.dataset import MISSING, Dataset
from binfeed.labels.listing import BY_FOLDERS, Labelling
from binfeed.labels.table import whole_number
from binfeed.labels.tree import walk_files
from binfeed.openmmlab.config import import_custom_modules, library_fault, require_mmaction
from binfeed.video.config import FRAMES, VIDEOS, MisplacedError, VideoConfig
from binfeed.video.entries import VIDEO_SUFFIXES, Entry, Finder, counts, read_video_entries

_OTHER_TASKS = {"keypoint", "audio_path", "gt_bboxes", "timestamp", "text", "annotations"}


def infos_of_own_type(config: VideoConfig, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    kind = printable(settings["type"])
    require_mmaction(f"A {kind}")
    with library_logs_hidden():
        import_custom_modules(config.custom_imports)
        try:
            from mmaction.registry import DATASETS

            dataset = DATASETS.build(dict(settings))
            infos = [dataset.get_data_info(index) for index in range(len(dataset))]
        except Exception as error:
            raise BinfeedError(
                f"mmaction2 cannot build the {kind}: {library_fault(error)}. Correct the config or its data."
            ) from error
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


NO_LABEL = -1

_MOST_CLASSES = 1_000_000
_MOST_FRAMES = 2**31 - 1  # mmaction2 holds their indices as int32
_THOUSANDS = re.compile(r"\d{1,3}[.,]000")  # a spreadsheet's thousand must not pass for 1.0
_FIELD_NAMES = {"offset": "offset", "total_frames": "frame count"}

_Fault = tuple[str, str]


@dataclass(frozen=True)
class VideoDataset:
    """`infos` has, for each record's source, the dict that mmaction2 hands to the pipeline.

    A source is a path under the dataset's root, and with `with_offset` is `folder#offset+frames`.
    With `multi_class`, an info's label is a list, and its record has no label.
    """

    dataset: Dataset
    infos: Mapping[str, dict[str, Any]]


class _Sample(NamedTuple):
    place: str
    info: dict[str, Any]
    fault: _Fault | None = None


def list_video_folder(root: Path, labelling: Labelling = BY_FOLDERS) -> VideoDataset:
    """List a folder of videos. `labelling.labels` is read as a config's ann_file is."""
    if labelling.labels is None:
        tree = walk_files(root, VIDEO_SUFFIXES)
        return VideoDataset(Dataset(root, tree.images, (), tree.ignored, tree.demo), {})
    part = {"type": VIDEOS, "ann_file": str(labelling.labels), "prefix": str(root), "modality": "RGB"}
    plain = {"start_index": 0, "multi_class": False, "indices": None}
    config = VideoConfig(
        name="",
        generation="1.x",
        dataset={**part, **plain},
        pipeline=[],
        preprocessor=None,
        average_clips=None,
        num_classes=None,
    )
    return list_videos(config, labelling)


def list_videos(config: VideoConfig, labelling: Labelling = BY_FOLDERS) -> VideoDataset:
    """Faults of single entries are in the result. Those of a whole list are raised."""
    root = _common_root([part["prefix"] for part in config.parts])
    measure = cache(_measure)  # clips share a folder
    records, faults, infos = [], [], {}
    first_places: dict[str, str] = {}
    for part in config.parts:
        within = f" of {os.path.basename(part['ann_file'])}" if len(config.parts) > 1 else ""
        for place, info, fault in _samples(config, part):
            place += within
            path = info.get("frame_dir") or info.get("filename") or ""
            source = _source(path, root, info)
            measured = measure(path, is_folder="frame_dir" in info)
            fault = fault or _label_fault(info["label"], config.num_classes)
            if isinstance(measured, _Unusable):
                fault = fault if fault and fault[0] == "bad-entry" else (measured.kind, measured.reason)
            elif source in infos:
                fault = "listed-twice", f"listed before, at {first_places[source]}"
            else:
                is_labelled = not fault and isinstance(info["label"], int) and info["label"] != NO_LABEL
                records.append(Record(source, info["label"] if is_labelled else None, *measured))
                infos[source], first_places[source] = info, place
            if fault:
                faults.append(Skipped(source, fault[0], f"{place}: {fault[1]}"))
    if not (records or faults):
        raise BinfeedError(f"{printable(config.parts[0]['ann_file'])} gives no samples. Check the list.")
    labels = [record.label for record in records if record.label is not None]
    class_names = tuple(map(str, range(config.num_classes or 1 + max(labels)))) if labels else ()
    return VideoDataset(Dataset(Path(root), records, class_names, {}, demo=False, faults=faults), infos)


def _common_root(prefixes: Sequence[str]) -> str:
    paths = list(map(os.path.abspath, prefixes))
    return prefixes[0] if len(set(paths)) == 1 else os.path.commonpath(paths)


def _source(path: str, root: str, info: Mapping[str, Any]) -> str:
    source = os.path.abspath(path).removeprefix(os.path.join(os.path.abspath(root), "")) if path else ""
    source = source.replace(os.sep, "/")
    return f"{source}#{info['offset']}+{info['total_frames']}" if "offset" in info else source


def _samples(config: VideoConfig, part: Mapping[str, Any]) -> Iterator[_Sample]:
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
    if "settings" in part:
        for number, info in enumerate(infos_of_own_type(config, part["settings"]), 1):
            yield _Sample(f"sample {number:,}", {"label": NO_LABEL, **info})
        return
    if not os.path.isdir(part["prefix"] or "."):
        raise MisplacedError(
            f"{printable(part['prefix'])} is not a folder. ",
            "Give the one that the list's paths start from with --data-root.",
        )
    entries = _subset(read_video_entries(part), part["indices"])
    is_frames = part["type"] == FRAMES
    finder = Finder(part["prefix"], folders=is_frames)
    has_labels = any(len(entry.numbers) > len(counts(part)) for entry in entries)
    shared = {key: part[key] for key in ("modality", "start_index", "filename_tmpl") if key in part}
    for index, entry in enumerate(entries):
        name = next(iter(finder.matches(entry.name)), entry.name)
        numbers, fault = _numbers(entry, part, has_labels=has_labels)
        info = {"frame_dir" if is_frames else "filename": name and os.path.join(part["prefix"], name)}
        info |= numbers | shared | ({"sample_idx": index} if config.generation == "1.x" else {})
        yield _Sample(entry.place, info, ("bad-entry", fault) if fault else None)


def _subset(entries: list[Entry], indices: Any) -> list[Entry]:
    if indices is None or isinstance(indices, int):
        return entries[indices:] if indices and indices < 0 else entries[:indices]
    try:
        return [entries[index] for index in indices]
    except (IndexError, TypeError) as error:
        raise BinfeedError(
            f"The dataset's indices do not fit its list of {len(entries):,} videos. Correct them."
        ) from error


def _numbers(entry: Entry, part: Mapping[str, Any], *, has_labels: bool) -> tuple[dict[str, Any], str]:
    """The info's counts and label, and the first thing that is wrong with them."""
    fields = counts(part)
    faults = [entry.fault, "" if entry.name else "has no file name"]
    values: dict[str, Any] = {}
    for field, cell in zip(fields, [*entry.numbers, "", ""], strict=False):
        least, value = (
            int(field == "total_frames"),
            None if _THOUSANDS.fullmatch(cell) else whole_number(cell),
        )
        if value is None or not least <= value <= _MOST_FRAMES:
            wrong = f"the {_FIELD_NAMES[field]} {cell} is not a whole number from {least} to {_MOST_FRAMES:,}"
            faults.append(wrong if cell else f"has no {_FIELD_NAMES[field]}")
            value = 0
        values[field] = value
    cells = entry.numbers[len(fields) :]
    labels = [label for cell in cells if (label := whole_number(cell)) is not None]
    faults += [f'the label "{cell}" is not a class index' for cell in cells if whole_number(cell) is None]
    if part["multi_class"]:
        values["label"] = labels
    else:
        values["label"] = labels[0] if len(labels) == 1 else NO_LABEL
        if len(cells) > 1:
            settings = "multi_class=True" + (" or with_offset=True" if len(fields) == 1 else "")
            faults.insert(1, f"has {len(entry.numbers)} numbers after its name, which needs {settings}")
        elif has_labels and not cells:
            faults.append(f"lacks a number that the others have; write {NO_LABEL} for no label")
    return values, next(filter(None, faults), "")


def _label_fault(label: object, num_classes: int | None) -> _Fault | None:
    limit = num_classes or _MOST_CLASSES
    for one in label if isinstance(label, list) else [label]:
        if isinstance(one, int) and not NO_LABEL <= one < limit:
            why = f"num_classes is {limit:,}" if num_classes else f"labels run from 0 to {limit - 1:,}"
            return "label-out-of-range", f"label {one} is out of range, since {why}"
    return None


@dataclass(frozen=True)
class _Unusable:
    kind: str
    reason: str


def _measure(path: str, *, is_folder: bool) -> tuple[int, int] | _Unusable:
    """The size and the time of a file, or of a folder's files together."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return _Unusable(MISSING, f"no such {'folder' if is_folder else 'file'}")
    except OSError:
        return 0, 0  # still a sample, so that reading it reports why it cannot be read
    if not (stat.S_ISDIR if is_folder else stat.S_ISREG)(status.st_mode):
        return _Unusable("bad-entry", "is not a folder of frames" if is_folder else "is not a file")
    if not is_folder:
        return status.st_size, status.st_mtime_ns
    try:
        with os.scandir(path) as found:
            frames = [one.stat() for one in found if not one.name.startswith(".") and one.is_file()]
    except OSError:
        return 0, 0
    return sum(frame.st_size for frame in frames), max((frame.st_mtime_ns for frame in frames), default=0)
