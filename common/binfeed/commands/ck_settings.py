"""bench-ck's settings: read from CK's variables, its list of images, its class names and val.txt."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from binfeed.batches.reader import finished_manifest, is_batch_set
from binfeed.core.doubts import left_out
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note, warn
from binfeed.core.text import counted
from binfeed.data.labels.classes import read_class_names
from binfeed.data.labels.dataset import BAD_ENTRY, Fault, LabelRange
from binfeed.data.labels.index import unusable_labels
from binfeed.data.labels.match import SourceMatcher
from binfeed.data.labels.read import UnmatchedListError, read_entries
from binfeed.data.labels.table import whole_number
from binfeed.data.labels.text import read_lines
from binfeed.data.labels.tree import IMAGE_SUFFIXES
from binfeed.runtime.vendors.ck import layout
from binfeed.runtime.vendors.ck import variables as ck
from binfeed.runtime.vendors.ck.loading import Loading
from binfeed.runtime.vendors.ck.settings import CkSettings, Image


def read_settings(env: ck.Variables, *, whole_list: bool) -> CkSettings:
    """Read the variables and their files. With `whole_list`, the default is all batches, not CK's 1."""
    loading = Loading.from_variables(env)
    size = env.count(ck.BATCH_SIZE, 1)
    folder = Path(env.values[ck.IMAGES])
    if not folder.is_dir():
        raise BinfeedError(f"{ck.IMAGES} is {folder}, which is not a folder. Set it to that of the images.")
    if is_batch_set(folder):
        finished_manifest(folder)
    image_list = folder / env.values[ck.IMAGE_LIST]
    with _named_by(ck.IMAGE_LIST):
        lines = [line.strip() for _, line in read_lines(image_list, not_comments=("#",))]
    listed = {line: _stem(line, env.text(ck.EXTENSION)) for line in lines}
    entries = _chosen_entries(env, image_list, lines, size, whole_list=whole_list)
    loading.require_files([folder / entry for entry in entries])
    names_file = env.path(ck.CLASS_NAMES)
    with _named_by(ck.CLASS_NAMES):
        class_names = read_class_names(names_file) if names_file else []
    truth_file = _find_truth(env.path(ck.AUX), folder, names_file)
    stems = [listed[entry] for entry in entries]
    truth = read_truth(truth_file, set(stems), listed.values()) if truth_file else {}
    if env.switch(ck.LOADGEN):
        warn(f"{ck.LOADGEN} has no effect: this benchmark does not use MLPerf's LoadGen.")
    return CkSettings(
        folder=folder,
        images=[
            Image(entry, *truth.get(stem, (stem + layout.ORIGINAL_SUFFIX, None)))
            for entry, stem in zip(entries, stems, strict=True)
        ],
        loading=loading,
        batch_size=size,
        padded_size=max(size, env.count(ck.MAX_BATCH_SIZE, size)) if env.switch(ck.USE_DLA) else None,
        class_names=class_names,
        truth_file=truth_file,
        silent=env.switch(ck.SILENT),
    )


@contextmanager
def _named_by(variable: str) -> Iterator[None]:
    try:
        yield
    except BinfeedError as error:
        raise BinfeedError(f"{error} The path comes from {variable}.") from error


def _chosen_entries(
    env: ck.Variables, path: Path, lines: Sequence[str], size: int, *, whole_list: bool
) -> list[str]:
    """Choose the lines of the image list that will be run, which fill whole batches."""
    entries = [line for line in lines if not line.startswith("# ")]
    skip = env.count(ck.SKIP, 0, lowest=0)
    if single := env.text(ck.SINGLE_IMAGE):
        stem = PurePosixPath(single).stem
        entries, skip = [entry for entry in entries if PurePosixPath(entry).stem == stem], 0
        if not entries:
            raise BinfeedError(f"{ck.SINGLE_IMAGE} is {single}, and {path} has no image of that name.")
    left = entries[skip:]
    count = env.count(ck.BATCH_COUNT, max(1, len(left) // size) if whole_list else 1)
    if len(left) < count * size:
        narrowed = f" after {ck.SKIP}={skip}" if skip else f" named as {ck.SINGLE_IMAGE}" if single else ""
        raise BinfeedError(
            f"{path} has {counted(len(left), 'image')}{narrowed}, too few for "
            f"{counted(count, 'batch', 'batches')} of {size:,}. Lower {ck.BATCH_COUNT} or {ck.BATCH_SIZE}."
        )
    if len(left) > count * size and not env.found(ck.BATCH_COUNT):
        cause = "CK runs whole batches only" if whole_list else f"{ck.BATCH_COUNT} is not set"
        left_out(f"Only {count * size:,} of {counted(len(left), 'image')} are run, since {cause}.")
    _require_own_results(path, left[: count * size])
    return left[: count * size]


def _require_own_results(path: Path, entries: Sequence[str]) -> None:
    """Refuse an entry whose result file, which has its name, would lie outside the results folder."""
    for entry in entries:
        if os.path.isabs(entry) or ".." in PurePosixPath(entry).parts:
            raise BinfeedError(f"{path} lists {entry}. Give paths within {ck.IMAGES}, without `..`.")
    if repeats := len(entries) - len(set(entries)):
        note(f"{path} repeats {counted(repeats, 'line')}. Each is run as often as listed, and scored once.")


def _stem(name: str, extension: str | None = None) -> str:
    if extension and name.endswith(suffix := f".{extension.strip('. ')}"):
        return name.removesuffix(suffix)
    return os.path.splitext(name)[0]


def _find_truth(aux: Path | None, images: Path, names_file: Path | None) -> Path | None:
    if aux and not (aux / layout.TRUTH).exists():
        raise BinfeedError(f"{ck.AUX} is {aux}, which has no {layout.TRUTH}. Correct or unset it.")
    folders = filter(None, (aux, images, names_file.parent if names_file else None))
    return next((path for folder in folders if (path := folder / layout.TRUTH).exists()), None)


class _StemMatcher(SourceMatcher):
    """Finds images by their names without a suffix, as val.txt names the originals."""

    def matches(self, name: str) -> list[str]:
        return [stem for stem in (name, _stem(name)) if stem in self._sources][:1]


def read_truth(path: Path, stems: Collection[str], listed: Iterable[str] = ()) -> dict[str, tuple[str, int]]:
    """Find the name and class that val.txt gives each of `stems`. `listed` stems help to find its columns."""
    matcher = _StemMatcher(path.parent, [*stems, *listed])
    lines = read_lines(path, not_comments=matcher.hash_names)
    if not lines:
        return {}
    try:
        entries = read_entries(path, lines, matcher, IMAGE_SUFFIXES)
    except UnmatchedListError:
        return {}
    texts = entries.labels or [""] * len(entries.names)
    unusable = unusable_labels(set(texts))
    truth: dict[str, tuple[str, int]] = {}
    for line, name, text in zip(entries.lines, entries.names, texts, strict=True):
        if (stem := next(iter(matcher.matches(name)), "")) not in stems:
            continue
        number = whole_number(text)
        label = Fault(BAD_ENTRY, f"{text} is not a number") if number is None else LabelRange().check(number)
        label = entries.faults.get(line) or unusable.get(text) or label
        if isinstance(label, Fault):
            raise BinfeedError(f"{path}, line {line:,}: {label.cause}. Give {name} a class number, from 0.")
        if truth.setdefault(stem, (name, label))[1] != label:
            raise BinfeedError(f"{path}, line {line:,}: {stem} has another class above. Keep one of them.")
    return truth
