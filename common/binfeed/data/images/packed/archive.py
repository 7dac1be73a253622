"""Tar and zip archives of images as a source: one file, several, or WebDataset's shards."""

import json
import posixpath
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from binfeed.batches.class_names import is_wnid
from binfeed.batches.format import Record, Skipped
from binfeed.core.doubts import doubt, unsettled
from binfeed.core.errors import BinfeedError, BrokenSampleError, first_line
from binfeed.core.names import decode, natural_key
from binfeed.core.progress import note
from binfeed.core.text import byte_size, counted, printable, shell_word, some_names
from binfeed.data.images.packed.members import FOLDER, NOWHERE, Member, Tar
from binfeed.data.images.packed.room import ENTRY_BYTES, Room
from binfeed.data.images.packed.shards import Contents, PackedImages, Shard, Shards, is_named
from binfeed.data.images.packed.zip import Zip
from binfeed.data.labels.columns import Entries, entries_of, may_matter
from binfeed.data.labels.dataset import BAD_ENTRY, Dataset, Fault
from binfeed.data.labels.folders import SPLIT, split_rank
from binfeed.data.labels.listing import Labelling
from binfeed.data.labels.table import cell_text, table_of_objects, unquoted
from binfeed.data.labels.tree import (
    ARCHIVE_SUFFIXES,
    DEMO_MARKER,
    IMAGE_SUFFIXES,
    FileTree,
    holds_no_images,
    is_hidden,
)

_MOST_EMPTY_FILES = 10_000
_MOST_JSON_BYTES, _MOST_TEXT_BYTES = 10_000_000, 10_000
_CELL_BYTES = 8
_GZIP_STATES, _LEAST_GZIP_SPACING = 1500, 1 << 17  # each state takes about 50 kB
_UNREADABLE = "its label cannot be read"

_Fields = tuple[tuple[str, str], ...]

_decode_short = lru_cache(maxsize=1 << 10)(decode)  # a class recurs in many samples


class _Image(NamedTuple):
    """An image in an archive. `key` names its WebDataset sample, and `fields` are what lies beside it."""

    name: str
    size: int
    place: int
    archive: Tar | Zip
    key: str = ""
    fields: _Fields = ()


@dataclass
class _Scan:
    """What the archives hold.

    Unless a list gives the labels, the `.json` members are read, and as text those with the `text_suffixes`:
    `.cls`, and any that an option names as a column. `lone_labels` are those that have no image.
    """

    labelling: Labelling
    ignored: Counter[str]
    room: Room
    images: list[_Image] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)
    dead_links: list[str] = field(default_factory=list)
    lone_labels: list[str] = field(default_factory=list)
    dos_names: set[str] = field(default_factory=set)
    label_files: int = 0
    is_unicode: bool = True
    demo: bool = False

    def __post_init__(self) -> None:
        self._may_matter = cache(partial(may_matter, position=None, labelling=self.labelling))
        self._shared: dict[_Fields, _Fields] = {}
        named = [
            "cls",
            self.labelling.label_column,
            *(word.partition("=")[0] for word in self.labelling.where),
        ]
        suffixes = {title.rpartition(".")[2].lower() for title in named if title}
        self.text_suffixes = suffixes - {"json", *(suffix[1:] for suffix in IMAGE_SUFFIXES)}

    def add(self, archive: Tar | Zip, prefix: str) -> None:
        """Add an archive's members as if it were unpacked into `prefix`. Raises BrokenSampleError."""
        images: list[Member] = []
        beside: dict[str, _Fields] = {}
        try:
            with archive.listing(self.room) as (members, read):
                for path, size, place in self._samples_and_labels(members, prefix):
                    key, _, suffix = path.rpartition(".")
                    if (suffix := suffix.lower()) in self.text_suffixes or suffix == "json":
                        fields = beside.get(key, ()) + self._fields(suffix, partial(read, place, size), size)
                        if fields not in self._shared:
                            self.room.take(
                                sum(ENTRY_BYTES + len(title) + len(text) for title, text in fields)
                            )
                        beside[key] = self._shared.setdefault(fields, fields)
                        self.label_files += 1
                    else:
                        images.append((path, size, place))
        finally:  # checking goes on with what came before the damage
            self._add_images(archive, images, beside)

    def _add_images(self, archive: Tar | Zip, images: Sequence[Member], beside: dict[str, _Fields]) -> None:
        """Add the images, each with the fields that lie `beside` it under its key."""
        keys = [_key_of(name, beside) for name, _, _ in images] if beside else [""] * len(images)
        known = set(keys)
        for lone in sorted(beside.keys() - known):
            if (key := _key_of(f"{lone}.", ())) not in known:
                if _is_of_a_sample(lone, beside[lone]):
                    self.lone_labels.append(lone)
            else:  # as in 0.output.cls
                start = lone[len(key) + 1 :]
                more = (
                    (f"{start}.{title}" if title in self.text_suffixes else title, text)
                    for title, text in beside[lone]
                )
                beside[key] = (*more, *beside.get(key, ()))
        self.images += (
            _Image(*member, archive, key, beside.get(key, ()))
            for member, key in zip(images, keys, strict=True)
        )

    def _samples_and_labels(self, members: Iterable[Member], prefix: str) -> Iterator[Member]:
        """Yield the members that matter, and count the rest."""
        suffixes = {suffix[1:] for suffix in IMAGE_SUFFIXES} | (
            set() if self.labelling.labels else {"json", *self.text_suffixes}
        )
        last_folder, is_in_hidden, empty_allowed = None, False, _MOST_EMPTY_FILES
        for path, size, place in members:
            if size:
                empty_allowed += 10
            elif place != FOLDER:
                empty_allowed -= 1
            if empty_allowed < 0:
                raise BrokenSampleError(
                    "damaged", f"has over {_MOST_EMPTY_FILES:,} empty files, and little else"
                )
            path = f"{prefix}{path}/" if place == FOLDER else prefix + path
            folder, _, name = path.rpartition("/")
            if folder != last_folder:
                last_folder, is_in_hidden = folder, any(map(is_hidden, folder.split("/")))
                self.folders.add("" if is_in_hidden else folder)
            stem, _, suffix = name.rpartition(".")
            if is_in_hidden or is_hidden(name):
                self.demo |= name == DEMO_MARKER
                if name:
                    self.ignored["hidden or system file"] += 1
            elif stem and suffix.lower() in suffixes:
                yield path, size, place
            elif place == NOWHERE and not stem:  # it may have been a folder of images
                self.dead_links.append(path)
            elif name:
                self.ignored["other file"] += 1

    def _fields(self, suffix: str, read: Callable[[], bytes], size: int) -> _Fields:
        """Read a text or `.json` member. A value that cannot matter is left blank."""
        is_text = suffix != "json"
        try:
            if size > (most := _MOST_TEXT_BYTES if is_text else _MOST_JSON_BYTES):
                raise ValueError(f"over {byte_size(most)}")
            data = read() if size else b""
            text, guess = _decode_short(data) if is_text else decode(data)
            self.is_unicode &= guess is None
            if is_text:
                return ((suffix, unquoted(text)),)
            values = json.loads(text)
        except (BrokenSampleError, ValueError, RecursionError) as error:
            fault = _UNREADABLE, f"its .{suffix} member cannot be read: {first_line(error)}"
            return (fault, (suffix, "")) if is_text else (fault,)
        pairs = values.items() if isinstance(values, dict) else [("label", values)]
        return tuple(
            (key, cell_text(value) if key == "cls" or self._may_matter(key) else "") for key, value in pairs
        )


def _is_of_a_sample(key: str, fields: _Fields) -> bool:
    """Whether members without an image label one that is absent, unlike README.txt or classes.json."""
    is_numbered = any(map(str.isdigit, posixpath.basename(key)))
    return any(_is_cls(title) or (is_numbered and text and title != _UNREADABLE) for title, text in fields)


def _key_of(name: str, keys: Container[str]) -> str:
    """Give the name up to its last dot if that has a label, and else, as WebDataset does, up to its first."""
    if (stem := name.rpartition(".")[0]) in keys:
        return stem
    return name[: name.index(".", name.rfind("/") + 1)]


class ArchiveSource(PackedImages):
    """Archives are read as the folder that they would unpack to, less the folders around all the images.

    WebDataset's samples keep their order, and take their labels from the `.cls` or `.json` of their name.
    """

    kind = "an archive of images"
    shard_suffixes = ARCHIVE_SUFFIXES

    def read_contents(self, shards: FileTree, split: str | None) -> Contents:
        labelling, several = self.options.labelling, len(shards.files) > 1
        base = shards.root if several else shards.root / shards.files[0].source
        scan = self._scanned
        images = _in_split(base, scan, split) if split else scan.images
        pairs = {pair for fields in {image.fields for image in images} for pair in fields}
        is_webdataset = any(
            labelling.label_column or labelling.where or _is_cls(title) or (value and title != _UNREADABLE)
            for title, value in pairs
        )
        if not labelling.labels:  # with a list, the options are for its columns
            images = _one_for_each_key(base, scan, images, is_labelled=is_webdataset)
        if is_webdataset:
            scan.room.take(_CELL_BYTES * len(images) * len({title for title, _ in pairs}))
        else:
            scan.lone_labels.clear()
            scan.ignored["other file"] += scan.label_files
            if pairs:
                titles = sorted({title for title, _ in pairs} - {_UNREADABLE})
                found = f"{some_names(titles, 8)}. --label-column names it" if titles else "none can be read"
                note(f"No key in the .json members of {printable(base)} is called a label: {found}.")
        around = _common_folder(images)
        start = len(around)
        tops = {name[start:].partition("/")[0] for name in scan.folders if name.startswith(around)} - {""}
        if (
            is_webdataset
            and not split
            and len(splits := sorted(filter(SPLIT.fullmatch, tops), key=split_rank)) > 1
        ):
            way_out = f"Choose one, as with --split {shell_word(splits[0])}"
            raise BinfeedError(f"{printable(base)} mixes splits: {some_names(splits)}. {way_out}")
        in_shards = is_webdataset or (several and not any("/" in image.name[start:] for image in images))
        if several and in_shards:
            root, names = base, [f"{image.archive.file.source}/{image.name}" for image in images]
        else:
            root, names = base / around, [image.name[start:] for image in images]

        places: dict[str, tuple[Shard, int]] = {}
        files = []
        for name, image in zip(names, images, strict=True):
            places[name] = image.archive, image.place
            files.append(Record(name, None, image.size, image.archive.file.mtime_ns))
        if len(places) < len(names):
            repeated = [name for name, count in Counter(names).items() if count > 1]
            raise BinfeedError(
                f"{printable(base)} holds several images of one name: {some_names(repeated)}. "
                "Pack each name once, or give one archive at a time."
            )
        if not is_webdataset:
            files.sort(key=lambda file: natural_key(file.source))
        folders, ignored = sorted(tops, key=natural_key), dict(sorted((+scan.ignored).items()))
        entries = _entries(base, names, images, scan) if is_webdataset else None
        if entries and entries.labels is None and not several:
            in_shards = False  # class folders may give what the members do not
        tree = FileTree(root, files, folders, ignored, scan.demo, archive=base, in_shards=in_shards)
        return Contents(tree, Shards(places), entries)

    def list_samples(self) -> Dataset:
        labelling, scan = self.options.labelling, self._scanned
        dataset = super().list_samples()
        if links := scan.dead_links:
            found = f"The dataset has {counted(len(links), 'link')} to no file in it: {some_names(links)}."
            doubt("missing-samples", found, "Pack the files themselves")
        if lone := scan.lone_labels:
            found = f"The dataset has {counted(len(lone), 'label')} without an image: {some_names(lone)}."
            doubt("missing-samples", found, "Pack the images too")
        unsure = sorted(scan.dos_names.intersection(dataset.class_names))
        is_sorted = labelling.class_map == "auto" and dataset.class_names != tuple(labelling.model_classes)
        if unsure and is_sorted and not labelling.labels:
            unsettled(
                f"{printable(self.path)} does not store these classes' names as Unicode, so they may be "
                f"misread, and sort in another order: {some_names(unsure)}. Pack it again with names in "
                "UTF-8, or pass --class-map folders if they are right."
            )
        return dataset

    @cached_property
    def _scanned(self) -> _Scan:
        shards = self._shards[0]
        packed_bytes = sum(file.size for file in shards.files)
        scan = _Scan(self.options.labelling, Counter(shards.ignored), Room(self.path, packed_bytes))
        spacing = max(_LEAST_GZIP_SPACING, packed_bytes // _GZIP_STATES)
        for file in shards.files:
            is_zip = file.source.lower().endswith(".zip")
            stem = posixpath.basename(file.source).partition(".")[0]
            try:
                archive = Zip(shards.root, file) if is_zip else Tar(shards.root, file, spacing)
                scan.add(archive, f"{stem}/" if is_wnid(stem) else "")
                if isinstance(archive, Zip):
                    scan.dos_names |= archive.dos_names
            except BrokenSampleError as error:
                self.damaged.append(Skipped(file.source, error.kind, error.reason))
        self.refuse_damaged(found_images=any(image.size for image in scan.images))
        if not scan.images:
            scan.ignored["other file"] += scan.label_files
            raise holds_no_images(self.path, +scan.ignored)
        return scan


def _in_split(base: Path, scan: _Scan, split: str) -> list[_Image]:
    """Keep the images under the outermost folder of that name, or all if it is the archive that has it."""
    folder = f"/{split.strip('/')}/"
    depths = {
        name: f"/{name}/".partition(folder)[0].count("/") for name in scan.folders if folder in f"/{name}/"
    }
    least = min(depths.values(), default=0)
    chosen = [image for image in scan.images if depths.get(image.name.rpartition("/")[0]) == least]
    archives = {image.archive.file.source for image in scan.images}
    if not (chosen or all(is_named(name, split) for name in archives)):
        start = len(_common_folder(scan.images))
        tops = sorted(
            {image.name[start:].partition("/")[0] for image in scan.images if "/" in image.name[start:]}
        )
        raise BinfeedError(
            f"{printable(base)} has no images in a folder {printable(split)}. "
            + (
                f"Give --split one of {some_names(tops, 8)}, or leave it out."
                if tops
                else "Leave --split out."
            )
        )
    if chosen:
        scan.lone_labels = [name for name in scan.lone_labels if folder in f"/{name}"]
        scan.dead_links = [name for name in scan.dead_links if folder in f"/{name}/"]
    scan.ignored["unchosen image"] += len(scan.images) - len(chosen or scan.images)
    return chosen or scan.images


def _common_folder(images: Sequence[_Image]) -> str:
    """Give the folders around all the images, with a slash after each. A WordNet id is a class."""
    shared = posixpath.commonprefix([image.name for image in images]).split("/")[:-1]
    return "".join(f"{name}/" for name in takewhile(lambda name: not is_wnid(name), shared))


def _one_for_each_key(base: Path, scan: _Scan, images: list[_Image], *, is_labelled: bool) -> list[_Image]:
    """Keep the images of --file-column, and refuse samples that have several, as 0.jpg and 0.mask.png."""
    keys = [image.key or _key_of(image.name, ()) for image in images]
    kinds = [image.name[len(key) + 1 :] for image, key in zip(images, keys, strict=True)]
    samples = [(image.archive.file.source, key) for image, key in zip(images, keys, strict=True)]
    choices = list(dict.fromkeys(kinds))
    if file_column := scan.labelling.file_column:
        if file_column in choices:
            kept = {sample for sample, kind in zip(samples, kinds, strict=True) if kind == file_column}
            scan.lone_labels += (key for file, key in dict.fromkeys(samples) if (file, key) not in kept)
            scan.ignored["unchosen image"] += len(images) - len(kept)
            return [image for image, kind in zip(images, kinds, strict=True) if kind == file_column]
        fault = f"no .{printable(file_column)} images"
    else:
        if is_labelled:
            labelled = [sample for sample, image in zip(samples, images, strict=True) if image.fields]
            has_several = len(set(labelled)) < len(labelled)
        else:
            # A few kinds that recur in most samples, unlike cat.1.jpg and cat.2.jpg, or a chance namesake.
            repeated = sum(count > 1 for count in Counter(samples).values())
            is_numbered = any(kind[0].isdigit() for kind in choices)
            has_several = 2 * repeated > max(len(set(samples)), len(choices)) and not is_numbered
        if not has_several or len(choices) == 1:
            return images
        fault = "several images in a sample"
    raise BinfeedError(f"{printable(base)} has {fault}. Give --file-column one of {some_names(choices, 8)}.")


def _is_cls(title: str) -> bool:
    return title.rpartition(".")[2] == "cls"


def _entries(base: Path, names: Sequence[str], images: Sequence[_Image], scan: _Scan) -> Entries:
    labelling = scan.labelling
    faults: dict[int, Fault] = {}

    def row(number: int) -> tuple[int, dict[str, str]]:
        fields = dict(images[number - 1].fields)
        if cause := fields.pop(_UNREADABLE, None):
            faults[number] = Fault(BAD_ENTRY, cause)
        return number, {"__key__": names[number - 1], **fields}

    table = replace(table_of_objects(map(row, range(1, len(names) + 1))), unit="sample")
    own = list(filter(_is_cls, table.header))
    label_column = labelling.label_column or ("cls" if "cls" in own else own[0] if len(own) == 1 else None)
    entries = entries_of(base, table, replace(labelling, file_column="__key__", label_column=label_column))
    return replace(entries, faults={**entries.faults, **faults}, is_unicode=scan.is_unicode)
