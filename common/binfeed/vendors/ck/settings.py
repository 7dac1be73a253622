"""A benchmark as CK's variables describe it, with its lists read."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from binfeed.batches.reader import finished_manifest, is_batch_set
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note, warn
from binfeed.core.text import counted
from binfeed.labels.table import DELIMITERS, unquoted, whole_number, without_remark
from binfeed.labels.text import lines_of, read_text
from binfeed.vendors.ck import layout
from binfeed.vendors.ck import variables as ck
from binfeed.vendors.ck.loading import Loading

_BEFORE_LAST_WORD = re.compile(rf"(?<![\s{DELIMITERS}])[\s{DELIMITERS}]++(?=[^\s{DELIMITERS}]+$)")


@dataclass(frozen=True)
class Image:
    """`entry` is its line in the list, and `original` its name in val.txt."""

    entry: str
    original: str
    label: int | None


@dataclass(frozen=True, kw_only=True)
class CkSettings:
    """`images` are those that will be run. `class_names` is empty where the model is to tell their number."""

    folder: Path
    images: Sequence[Image]
    loading: Loading
    batch_size: int
    padded_size: int | None
    class_names: Sequence[str]
    truth_file: Path | None
    silent: bool

    @property
    def batch_count(self) -> int:
        return len(self.images) // self.batch_size


def read_settings(given: ck.Variables, *, whole_list: bool) -> CkSettings:
    """With `whole_list`, the number of batches defaults to all that the list fills, and not to CK's 1."""
    loading = Loading.from_variables(given)
    size = given.count(ck.BATCH_SIZE, 1)
    folder = Path(given.values[ck.IMAGES])
    if not folder.is_dir():
        raise BinfeedError(f"{ck.IMAGES} is {folder}, which is not a folder. Set it to that of the images.")
    if is_batch_set(folder):
        finished_manifest(folder)
    entries = _chosen_entries(given, folder / given.values[ck.IMAGE_LIST], size, whole_list=whole_list)
    loading.require_files([folder / entry for entry in entries])
    names_file = given.path(ck.CLASS_NAMES)
    class_names = _class_names(names_file) if names_file else []
    truth_file = _find_truth(given.path(ck.AUX), folder, names_file)
    stems = [_stem(entry, given.text(ck.EXTENSION)) for entry in entries]
    truth = _read_truth(truth_file, set(stems)) if truth_file else {}
    if given.switch(ck.LOADGEN):
        warn(f"{ck.LOADGEN} has no effect: this benchmark does not use MLPerf's LoadGen.")
    return CkSettings(
        folder=folder,
        images=[
            Image(entry, *truth.get(stem, (stem + layout.ORIGINAL_SUFFIX, None)))
            for entry, stem in zip(entries, stems, strict=True)
        ],
        loading=loading,
        batch_size=size,
        padded_size=max(size, given.count(ck.MAX_BATCH_SIZE, size)) if given.switch(ck.USE_DLA) else None,
        class_names=class_names,
        truth_file=truth_file,
        silent=given.switch(ck.SILENT),
    )


def _text(path: Path, variable: str) -> str:
    try:
        return read_text(path)
    except BinfeedError as error:
        raise BinfeedError(f"{error} The path comes from {variable}.") from error


def _class_names(path: Path) -> list[str]:
    """Every line up to the last name is a class, whatever it holds."""
    text = _text(path, ck.CLASS_NAMES).rstrip()
    if not text:
        raise BinfeedError(f"{path} is empty. Set {ck.CLASS_NAMES} to a file with a line for each class.")
    return [line.strip() for line in text.split("\n")]


def _chosen_entries(given: ck.Variables, path: Path, size: int, *, whole_list: bool) -> list[str]:
    entries = [line.strip() for _, line in lines_of(_text(path, ck.IMAGE_LIST), not_comments=("#",))]
    entries = [entry for entry in entries if not entry.startswith("# ")]
    skip = given.count(ck.SKIP, 0, lowest=0)
    if single := given.text(ck.SINGLE_IMAGE):
        stem = PurePosixPath(single).stem
        entries, skip = [entry for entry in entries if PurePosixPath(entry).stem == stem], 0
        if not entries:
            raise BinfeedError(f"{ck.SINGLE_IMAGE} is {single}, and {path} has no image of that name.")
    left = entries[skip:]
    count = given.count(ck.BATCH_COUNT, max(1, len(left) // size) if whole_list else 1)
    if len(left) < count * size:
        narrowed = f" after {ck.SKIP}={skip}" if skip else f" named as {ck.SINGLE_IMAGE}" if single else ""
        raise BinfeedError(
            f"{path} has {counted(len(left), 'image')}{narrowed}, too few for "
            f"{counted(count, 'batch', 'batches')} of {size:,}. Lower {ck.BATCH_COUNT} or {ck.BATCH_SIZE}."
        )
    if len(left) > count * size and not given.found(ck.BATCH_COUNT):
        cause = "CK runs whole batches only" if whole_list else f"{ck.BATCH_COUNT} is not set"
        note(f"{count * size:,} of {counted(len(left), 'image')} will be run, since {cause}.")
    _require_own_results(path, left[: count * size])
    return left[: count * size]


def _require_own_results(path: Path, entries: Sequence[str]) -> None:
    """An entry names its result file too."""
    for entry in entries:
        if os.path.isabs(entry) or ".." in PurePosixPath(entry).parts:
            raise BinfeedError(f"{path} lists {entry}. Give paths within {ck.IMAGES}, without `..`.")
    if repeats := len(entries) - len(set(entries)):
        warn(f"{path} repeats {counted(repeats, 'line')}. Each is run and scored as often as it is listed.")


def _stem(name: str, extension: str | None = None) -> str:
    if extension and name.endswith(suffix := f".{extension.strip('. ')}"):
        return name.removesuffix(suffix)
    return os.path.splitext(name)[0]


def _find_truth(aux: Path | None, images: Path, names_file: Path | None) -> Path | None:
    if aux and not (aux / layout.TRUTH).exists():
        warn(f"{ck.AUX} is {aux}, which has no {layout.TRUTH}.")
    folders = filter(None, (aux, images, names_file.parent if names_file else None))
    return next((path for folder in folders if (path := folder / layout.TRUTH).exists()), None)


def _read_truth(path: Path, stems: set[str]) -> Mapping[str, tuple[str, int]]:
    """The name and class that the file gives each of `stems`, wherever in it they stand."""
    truth: dict[str, tuple[str, int]] = {}
    for number, line in lines_of(read_text(path)):
        *words, last = _BEFORE_LAST_WORD.split(without_remark(line).strip().rstrip(DELIMITERS))
        name = unquoted(words[0] if words else last)
        if (stem := name if name in stems else _stem(name)) not in stems:
            continue
        label = whole_number(unquoted(last)) if words else None
        if label is None or label < 0:
            raise BinfeedError(f"{path}, line {number:,}: give {name} a class number, from 0.")
        if truth.setdefault(stem, (name, label))[1] != label:
            raise BinfeedError(f"{path}, line {number:,}: {stem} has another class above. Keep one of them.")
    return truth
