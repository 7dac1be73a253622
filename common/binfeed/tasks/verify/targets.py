"""Tells what kind of thing a TARGET is, and lists its samples. A new kind of target is added here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from binfeed.batches.format import MANIFEST, METADATA
from binfeed.batches.reader import is_batch_set
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.progress import note, warn
from binfeed.core.text import shell_word
from binfeed.images.checker import ImageChecker
from binfeed.images.cifar.archive import is_cifar
from binfeed.images.cifar.choice import NO_CHOICE, CifarChoice
from binfeed.images.cifar.producer import CifarChecker
from binfeed.images.cifar.reader import read_cifar
from binfeed.images.decode import decoder_versions
from binfeed.labels.dataset import Dataset
from binfeed.labels.listing import BY_FOLDERS, Labelling, list_images
from binfeed.labels.tree import walk_images
from binfeed.openmmlab.config import is_config, load_config
from binfeed.sources.selection import requirements_of
from binfeed.tasks.verify.batch_set import batch_set_target
from binfeed.tasks.verify.checking import EXCLUDE_THEM, Target
from binfeed.tasks.verify.videos import holds_videos, video_config_target, video_folder_target
from binfeed.video.config import is_video_config

_DEFAULT_PHASE = "train"
_LABEL_FLAGS = ("--labels", "--class-map", "--label-offset")
_CONFIG_FLAGS = ("--phase", "--cfg-options")
_TIME_LIMIT = "--time-limit"
_VIDEO_CONFIG_FLAGS = ("--ann-file", "--data-root", _TIME_LIMIT)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The options that choose a target's samples. Each suits only some kinds of target."""

    labelling: Labelling = BY_FOLDERS
    phase: str | None = None
    cfg_options: Sequence[str] = ()
    ann_file: Path | None = None
    data_root: Path | None = None
    time_limit_s: float | None = None
    cifar: CifarChoice = NO_CHOICE

    def allow_only(self, flags: Sequence[str], what: str) -> None:
        given = {
            "--labels": self.labelling.labels != BY_FOLDERS.labels,
            "--class-map": self.labelling.class_map != BY_FOLDERS.class_map,
            "--label-offset": self.labelling.label_offset != BY_FOLDERS.label_offset,
            "--phase": self.phase is not None,
            "--cfg-options": bool(self.cfg_options),
            "--ann-file": self.ann_file is not None,
            "--data-root": self.data_root is not None,
            _TIME_LIMIT: self.time_limit_s is not None,
            **dict.fromkeys(self.cifar.flags(), True),
        }
        if unfit := [flag for flag, is_given in given.items() if is_given and flag not in flags]:
            raise UsageError(f"{what}, so {' and '.join(unfit)} would have no effect. Leave that out.")


def open_targets(name: str, selection: Selection) -> list[Target]:
    """One target, or two with one root where a batch set was written among its images."""
    path = Path(name)
    if is_cifar(path):
        selection.allow_only(selection.cifar.flags(), f"{name} is CIFAR")
        cifar = _cifar_target(path, selection.cifar)
        return [batch_set_target(path), cifar] if os.path.exists(path / MANIFEST) else [cifar]
    if not os.path.isdir(name):
        if is_config(name):
            selection.allow_only((*_CONFIG_FLAGS, *_VIDEO_CONFIG_FLAGS), f"{name} is a config")
            return [_config_target(name, selection)]
        fault = "is not a folder or a config" if os.path.exists(name) else "does not exist"
        raise BinfeedError(
            f"{shell_word(name)} {fault}. "
            "Give a folder of images or videos (and its list as --labels), CIFAR, a batch set, "
            "or an mmpretrain or mmaction2 config."
        )
    if holds_videos(path):
        selection.allow_only(("--labels", _TIME_LIMIT), f"{name} is a folder of videos")
        videos = video_folder_target(path, selection.labelling.labels, selection.time_limit_s)
        return [batch_set_target(path), videos] if (path / MANIFEST).exists() else [videos]
    if is_batch_set(path) and not _holds_images(path):
        selection.allow_only((), f"{name} is a batch set")
        return [batch_set_target(path)]
    if any(path.glob("*.bin")) and not _holds_images(path):
        raise BinfeedError(
            f"{shell_word(name)} has .bin files, but no images, and no hidden folder {METADATA} with a set's "
            "checksums. If it is a copy of a set, copy the whole folder: `cp SET/*` leaves that behind."
        )
    selection.allow_only(_LABEL_FLAGS, f"{name} is a folder")
    if (path / MANIFEST).exists():
        return [batch_set_target(path), _folder_target(path, selection.labelling)]
    if is_batch_set(path):
        note(f"{name} also holds an unfinished batch set, which is not checked.")
    return [_folder_target(path, selection.labelling)]


def _holds_images(folder: Path) -> bool:
    try:
        return bool(walk_images(folder).images)
    except BinfeedError:
        inside = (entry for entry in folder.iterdir() if not entry.name.startswith("."))
        if is_batch_set(folder) and any(entry.is_dir() for entry in inside):
            note(f"Only the batch set in {folder} is checked, not the folders inside it.")
        return False


def _folder_target(root: Path, labelling: Labelling) -> Target:
    try:
        return _image_target(list_images(root, labelling, collect_faults=True))
    except UsageError:
        raise
    except BinfeedError as error:
        if labelling.labels or isinstance(labelling.class_map, Path):
            raise
        layout_fault = str(error)
    tree = walk_images(root)
    warn("The folders give no sure labels, as the summary will explain. The files are checked all the same.")
    return _image_target(Dataset(root, tree.images, (), tree.ignored, tree.demo), layout_fault)


def _image_target(dataset: Dataset, layout_fault: str | None = None) -> Target:
    checker, needs = ImageChecker(dataset.root), requirements_of(dataset, decoder_versions)
    return Target(dataset, checker, "image", EXCLUDE_THEM, layout_fault=layout_fault, needs=needs)


def _cifar_target(path: Path, choice: CifarChoice) -> Target:
    cifar = read_cifar(path, choice, prefer=None, collect_faults=True)
    way_out = "Download, copy or write the broken files again." if cifar.faults else EXCLUDE_THEM
    return Target(cifar.dataset(), CifarChecker(cifar.images()), "image", way_out, chunk_records=1024)


def _config_target(name: str, selection: Selection) -> Target:
    from binfeed.openmmlab.dataset import list_mmpretrain

    config = load_config(name, selection.cfg_options)
    phase = selection.phase or _DEFAULT_PHASE
    if is_video_config(config):
        return video_config_target(
            config, phase, selection.time_limit_s, ann_file=selection.ann_file, data_root=selection.data_root
        )
    if selection.ann_file or selection.data_root:
        raise UsageError(
            f"{name} is a config for images, and --ann-file and --data-root are for mmaction2's. Pass "
            f"--cfg-options {phase}_dataloader.dataset.data_root=FOLDER, or the same with ann_file."
        )
    selection.allow_only(_CONFIG_FLAGS, f"{name} is a config for images")
    return _image_target(list_mmpretrain(config, phase))
