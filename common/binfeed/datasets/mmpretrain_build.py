"""Builds a config's dataset with mmpretrain itself, with no pipeline and no download."""

import inspect
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from binfeed.datasets.mmpretrain_lines import Line, read_lines
from binfeed.errors import BinfeedError
from binfeed.openmmlab import library_fault, library_output_hidden
from binfeed.progress import warn
from binfeed.text import counted, printable, some_names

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
    with library_output_hidden(), tempfile.TemporaryDirectory() as scratch:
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
