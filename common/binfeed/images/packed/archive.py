"""Tar and zip archives of images as a source: one file, several, or WebDataset's shards."""

import json
import posixpath
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from binfeed.batches.format import Record, Skipped
from binfeed.core.errors import BinfeedError, BrokenSampleError, first_line
from binfeed.core.progress import note, warn
from binfeed.core.text import byte_size, counted, printable, shell_word, some_names
from binfeed.images.packed.members import FOLDER, NOWHERE, Member, Tar, Zip
from binfeed.images.packed.shards import Contents, PackedImages, Shard, Shards, is_named
from binfeed.labels.columns import Entries, entries_of, may_matter
from binfeed.labels.dataset import BAD_ENTRY, Fault
from binfeed.labels.folders import SPLIT, split_rank
from binfeed.labels.imagenet import is_wnid
from binfeed.labels.listing import Labelling
from binfeed.labels.table import cell_text, table_of_objects, unquoted
from binfeed.labels.tree import (
    ARCHIVE_SUFFIXES,
    DEMO_MARKER,
    IMAGE_SUFFIXES,
    FileTree,
    holds_no_images,
    is_hidden,
    natural_key,
)

_MOST_EMPTY_FILES = 10_000
_MOST_LABEL_BYTES = 10_000_000
_GZIP_STATES, _LEAST_GZIP_SPACING = 1500, 1 << 17  # each state takes about 50 kB
_UNREADABLE = "its label cannot be read"

_Fields = tuple[tuple[str, str], ...]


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
    """What the archives hold. The `.cls` and `.json` members are read unless a list gives the labels."""

    labelling: Labelling
    ignored: Counter[str]
    images: list[_Image] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)
    dead_links: list[str] = field(default_factory=list)
    lone_labels: list[str] = field(default_factory=list)
    label_files: int = 0
    demo: bool = False

    def __post_init__(self) -> None:
        self._may_matter = cache(partial(may_matter, position=None, asked=self.labelling))
        self._shared: dict[_Fields, _Fields] = {}

    def add(self, archive: Tar | Zip, prefix: str) -> None:
        """Add an archive's members as if it were unpacked into `prefix`. Raises BrokenSampleError."""
        images: list[Member] = []
        beside: dict[str, _Fields] = {}
        try:
            with archive.listing() as (members, read):
                for path, size, place in self._samples_and_labels(members, prefix):
                    key, _, suffix = path.rpartition(".")
                    if (suffix := suffix.lower()) in ("cls", "json"):
                        fields = beside.get(key, ()) + self._fields(suffix, partial(read, place, size), size)
                        beside[key] = self._shared.setdefault(fields, fields)
                        self.label_files += 1
                    else:
                        images.append((path, size, place))
        finally:
            keys = [_key_of(name, beside) for name, _, _ in images] if beside else [""] * len(images)
            known = set(keys)
            for lone in sorted(beside.keys() - known):
                if (key := _key_of(f"{lone}.", ())) not in known:
                    self.lone_labels.append(lone)
                else:  # as in 0.output.cls
                    title = f"{lone[len(key) + 1 :]}.cls"
                    more = ((title if each == "cls" else each, value) for each, value in beside[lone])
                    beside[key] = (*more, *beside.get(key, ()))
            self.images += (
                _Image(*member, archive, key, beside.get(key, ()))
                for member, key in zip(images, keys, strict=True)
            )

    def _samples_and_labels(self, members: Iterable[Member], prefix: str) -> Iterator[Member]:
        """Yield the members that matter, and count the rest."""
        suffixes = {suffix[1:] for suffix in IMAGE_SUFFIXES} | (
            set() if self.labelling.labels else {"cls", "json"}
        )
        last_folder, is_in_hidden, others, empty_allowed = None, False, 0, _MOST_EMPTY_FILES
        for path, size, place in members:
            empty_allowed += 10 if size else -(place != FOLDER)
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
                self.ignored["hidden or system file"] += bool(name)
            elif stem and suffix.lower() in suffixes:
                yield path, size, place
            elif place == NOWHERE:
                self.dead_links.append(path)
            elif name:
                others += 1
        self.ignored["other file"] += others

    def _fields(self, suffix: str, read: Callable[[], bytes], size: int) -> _Fields:
        """Read a `.cls` or `.json` member. A value that cannot matter is left blank."""
        try:
            if size > _MOST_LABEL_BYTES:
                raise ValueError(f"over {byte_size(_MOST_LABEL_BYTES)}")
            data = read() if size else b""
            if suffix == "cls":
                return (("cls", unquoted(data.decode(json.detect_encoding(data)))),)
            values = json.loads(data)
        except (BrokenSampleError, ValueError, RecursionError) as error:
            cause = f"its .{suffix} member cannot be read: {first_line(error)}"
            return ((_UNREADABLE, cause), *[("cls", "")] * (suffix == "cls"))
        pairs = values.items() if isinstance(values, dict) else [("label", values)]
        return tuple(
            (key, cell_text(value) if key == "cls" or self._may_matter(key) else "") for key, value in pairs
        )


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
        scan = self._scan(shards)
        images = _in_split(base, scan, split) if split else scan.images
        pairs = {pair for fields in {image.fields for image in images} for pair in fields}
        is_webdataset = any(
            labelling.names_columns or _is_cls(title) or (value and title != _UNREADABLE)
            for title, value in pairs
        )
        if is_webdataset:
            images = _one_for_each_key(base, scan, images)
        else:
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
        entries = _entries(base, names, images, labelling) if is_webdataset else None
        if entries and entries.labels is None and not several:
            in_shards = False  # class folders may give what the members do not
        tree = FileTree(root, files, folders, ignored, scan.demo, archive=base, in_shards=in_shards)
        return Contents(tree, Shards(places), entries)

    def _scan(self, shards: FileTree) -> _Scan:
        scan = _Scan(self.options.labelling, Counter(shards.ignored))
        spacing = max(_LEAST_GZIP_SPACING, sum(file.size for file in shards.files) // _GZIP_STATES)
        for file in shards.files:
            is_zip = file.source.lower().endswith(".zip")
            stem = posixpath.basename(file.source).partition(".")[0]
            try:
                archive = Zip(shards.root, file) if is_zip else Tar(shards.root, file, spacing)
                scan.add(archive, f"{stem}/" if is_wnid(stem) else "")
            except BrokenSampleError as error:
                self.damaged.append(Skipped(file.source, error.kind, error.reason))
        self.refuse_damaged(found_images=any(image.size for image in scan.images))
        if not scan.images:
            scan.ignored["other file"] += scan.label_files
            raise holds_no_images(self.path, +scan.ignored)
        if scan.dead_links:
            scan.ignored["broken link"] += len(scan.dead_links)
            links = counted(len(scan.dead_links), "link")
            warn(f"Left out {links} to no file in the archive: {some_names(scan.dead_links)}.")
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
    scan.ignored["unchosen image"] += len(scan.images) - len(chosen or scan.images)
    return chosen or scan.images


def _common_folder(images: Sequence[_Image]) -> str:
    """Give the folders around all the images, with a slash after each. A WordNet id is a class."""
    shared = posixpath.commonprefix([image.name for image in images]).split("/")[:-1]
    return "".join(f"{name}/" for name in takewhile(lambda name: not is_wnid(name), shared))


def _one_for_each_key(base: Path, scan: _Scan, images: list[_Image]) -> list[_Image]:
    """Keep the images of --file-column, and refuse samples that still have several."""
    kinds = Counter(image.name[len(image.key) + 1 :] for image in images)
    if wanted := scan.labelling.file_column:
        scan.ignored["unchosen image"] += len(images) - kinds[wanted]
        images = [image for image in images if image.name == f"{image.key}.{wanted}"]
    labelled = [image for image in images if image.fields]
    keys = {(image.archive.file.source, image.key) for image in labelled}
    if not images or (len(keys) < len(labelled) and len(kinds) > 1 and not wanted):
        fault = f"no .{printable(wanted)} images" if wanted else "several images in a sample"
        raise BinfeedError(
            f"{printable(base)} has {fault}. Give --file-column one of {some_names(list(kinds), 8)}."
        )
    if lone := scan.lone_labels:
        scan.ignored["lone label"] += len(lone)
        warn(f"Left out {counted(len(lone), 'label')} without an image: {some_names(lone)}.")
    return images


def _is_cls(title: str) -> bool:
    return title.rpartition(".")[2] == "cls"


def _entries(base: Path, names: Sequence[str], images: Sequence[_Image], labelling: Labelling) -> Entries:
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
    return replace(entries, faults={**entries.faults, **faults})
