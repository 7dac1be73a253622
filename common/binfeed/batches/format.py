"""What a batch set's metadata says, and where it lies. docs/formats.md describes the format."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
import xxhash

from binfeed.batches.subset import Subset
from binfeed.core.boxes import Objects
from binfeed.core.checked_json import Positive, from_json, load_json, parsing
from binfeed.core.doubts import Caveat
from binfeed.core.sample import Target, TargetFile, target_keys
from binfeed.recipes.recipe import upgrade_recipe

FORMAT = 1
METADATA = ".binfeed"
PLAN = Path(METADATA, "plan.json")
SOURCES = Path(METADATA, "sources.jsonl")
MANIFEST = Path(METADATA, "manifest.json")
SAMPLES = Path(METADATA, "samples.jsonl")
GEOMETRY = Path(METADATA, "geometry.jsonl")
TARGETS = Path(METADATA, "targets")
CREATED = Path(METADATA, "created")
FAILED = Path(METADATA, "failed")
LISTINGS = Path(METADATA, "listings.json")
LOCK = Path(METADATA, "lock")
SHARE_LOCKS = Path(METADATA, "shares.lock")
PARTIAL = Path(METADATA, "partial")

EXCLUDED = "excluded"
DROPPED = "dropped"

IMPORTER = "import-batches"
"""The `made_by` of a set whose tensors were made elsewhere."""

SampleExtras = Mapping[str, Any]
"""JSON that a producer learnt of one sample, for its line in samples.jsonl."""
GEOMETRY_KEY = "geometry"
"""The one of the extras that has a file of its own, since a set's identity does not depend on it."""

Tail = Literal["pad", "short", "drop"]
new_checksum = xxhash.xxh3_128

BATCH_SUFFIXES = (".bin", ".npy")
"""Those of a file for each batch. CK's layout has others."""
DTYPES = ("float32", "float16", "uint8", "int8")
_FILE_NAME = re.compile(r"(?!\.)[^/\\\0\ud800-\udfff]+\.(bin|npy|rgb8|rgbf32)")
_NPY_MAGIC, _NPY_ALIGNMENT = b"\x93NUMPY\x01\x00", 64
_OPTIONAL = ("class_ids", "subset", "caveats", "made_by")
_WAY_OUT = "Copy the set again, or preprocess again with --overwrite."


class Record(NamedTuple):
    """A sample as a plan knows it. Size and time tell whether its source has changed."""

    source: str
    label: Target | None
    size: int
    mtime_ns: int

    @property
    def class_label(self) -> int | None:
        """The label, if it is a class."""
        return self.label if isinstance(self.label, int) else None


def has_boxes(records: Iterable[Record]) -> bool:
    return any(isinstance(record.label, Objects) for record in records)


def is_placed(records: Iterable[Record]) -> bool:
    """Whether the labels lie on the pictures, as boxes, masks and target pictures do."""
    return any(isinstance(record.label, Objects | TargetFile) for record in records)


def records_json(records: Record | list[Record]) -> str:
    return json.dumps(records, default=target_keys)


class Skipped(NamedTuple):
    """A sample that is not in the set. `kind` is "excluded", "dropped", or the way in which it is broken."""

    source: str
    kind: str
    reason: str


class BatchFile(NamedTuple):
    """A file of the set. `rows` leaves padding out, and a plan has no checksums yet.

    `extras` is empty, or has an entry for each row. The receipts carry it from the writer to samples.jsonl.
    """

    name: str
    rows: int
    checksum: str = ""
    extras: tuple[SampleExtras, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything but the samples that decides what a set holds. The mappings are JSON, and opaque here.

    `class_ids` are each label's category id, where the labels are COCO's JSON.
    `made_by` and most `caveats` are only recorded: plan.py's `deciding` leaves them out.
    """

    sample_shape: tuple[Positive, ...]
    dtype: str
    layout: str
    batch_size: Positive
    tail: Tail
    recipe: Mapping[str, Any]
    class_names: tuple[str, ...] = ()
    class_ids: tuple[int, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    demo: bool = False
    subset: Subset | None = None
    caveats: tuple[Caveat, ...] = ()
    made_by: str | None = None

    def with_caveats(self, caveats: Iterable[Caveat]) -> Self:
        return replace(self, caveats=tuple(dict.fromkeys([*self.caveats, *caveats])))

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype).newbyteorder("<")

    @property
    def row_bytes(self) -> int:
        return math.prod(self.sample_shape) * self.stored_dtype.itemsize

    def stored_rows(self, file: BatchFile) -> int:
        """Count the file's rows, padding included."""
        return self.batch_size if self.tail == "pad" else file.rows

    def header(self, file: BatchFile) -> bytes:
        """Give what precedes the file's rows: nothing, or a .npy header, which is the same with any NumPy."""
        if not file.name.endswith(".npy"):
            return b""
        shape = (self.stored_rows(file), *self.sample_shape)
        text = str({"descr": self.stored_dtype.str, "fortran_order": False, "shape": shape})
        text += " " * (-(len(_NPY_MAGIC) + 2 + len(text) + 1) % _NPY_ALIGNMENT) + "\n"
        return _NPY_MAGIC + len(text).to_bytes(2, "little") + text.encode()

    def file_bytes(self, file: BatchFile) -> int:
        return len(self.header(file)) + self.stored_rows(file) * self.row_bytes

    def to_json(self) -> dict[str, Any]:
        stored = json.loads(json.dumps(asdict(self)))
        return {key: value for key, value in stored.items() if value or key not in _OPTIONAL}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        # The other defaults are for callers: a stored set states those.
        names = [each.name for each in fields(cls) if each.name in stored or each.name not in _OPTIONAL]
        settings = from_json(cls, {name: stored[name] for name in names})
        if settings.dtype not in DTYPES:
            raise ValueError(f"dtype is {settings.dtype!r}")
        return replace(settings, recipe=upgrade_recipe(settings.recipe))


@dataclass(frozen=True)
class Contents:
    """What both a plan and a manifest say: the settings, the files in order, and the samples left out."""

    settings: Settings
    files: tuple[BatchFile, ...]
    skipped: tuple[Skipped, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            **self.settings.to_json(),
            "skipped": [sample._asdict() for sample in self.skipped],
            "batches": [
                {"file": name, "rows": rows} | ({"checksum": checksum} if checksum else {})
                for name, rows, checksum, _ in self.files
            ],
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        settings = Settings.from_json(stored)
        lists = from_json(_StoredLists, stored)
        files = tuple(
            BatchFile(valid_file_name(each.file), each.rows, each.checksum) for each in lists.batches
        )
        if len({file.name for file in files}) < len(files):
            raise ValueError("a file is listed twice")
        if not files or files[-1].rows > settings.batch_size:
            raise ValueError("the last batch is missing, or larger than the batch size")
        if any(file.rows != settings.batch_size for file in files[:-1]):
            raise ValueError("a batch before the last is not full")
        return cls(
            settings, files, tuple(Skipped(each.source, each.kind, each.reason) for each in lists.skipped)
        )


class _StoredFile(msgspec.Struct, gc=False):
    file: str
    rows: Positive
    checksum: str = ""


class _StoredSkipped(msgspec.Struct, gc=False):
    source: str
    kind: str
    reason: str


class _StoredLists(msgspec.Struct):
    batches: list[_StoredFile]
    skipped: list[_StoredSkipped]


def parsing_metadata(path: Path) -> AbstractContextManager[None]:
    """Report what goes wrong in the block as damage to this file of a set."""
    return parsing(path, _WAY_OUT)


def load_metadata(path: Path) -> dict[str, Any]:
    """Read a plan or a manifest, and refuse one of a newer format."""
    return load_json(path, _WAY_OUT, newest_format=FORMAT)


def valid_file_name(name: object) -> str:
    """Return `name`, or raise ValueError if reading or deleting it could reach outside the set."""
    if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a .bin file in the set")
    return name
