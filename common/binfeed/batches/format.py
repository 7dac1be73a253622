"""What a batch set's metadata says, and where it lies. docs/batch-sets.md describes the format."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import xxhash

from binfeed.batches.subset import Subset
from binfeed.core.errors import BinfeedError

FORMAT = 1
METADATA = ".binfeed"
PLAN = Path(METADATA, "plan.json")
SOURCES = Path(METADATA, "sources.jsonl")
MANIFEST = Path(METADATA, "manifest.json")
SAMPLES = Path(METADATA, "samples.jsonl")
FAILED = Path(METADATA, "failed")
LISTINGS = Path(METADATA, "listings.json")
LOCK = Path(METADATA, "lock")
SHARE_LOCKS = Path(METADATA, "shares.lock")
PARTIAL = Path(METADATA, "partial")

EXCLUDED = "excluded"
DROPPED = "dropped"

SampleExtras = Mapping[str, Any]
"""JSON that a producer learnt of one sample, for its line in samples.jsonl."""

Tail = Literal["pad", "short", "drop"]
new_checksum = xxhash.xxh3_128

DTYPES = ("float32", "float16", "uint8")
_FILE_NAME = re.compile(r"(?!\.)[^/\\\0\ud800-\udfff]+\.(bin|rgb8|rgbf32)")


class Record(NamedTuple):
    """A sample as a plan knows it. Size and time tell whether its source has changed."""

    source: str
    label: int | None
    size: int
    mtime_ns: int


class Skipped(NamedTuple):
    """A sample that is not in the set. `kind` is "excluded", "dropped", or the way in which it is broken."""

    source: str
    kind: str
    reason: str


class BatchFile(NamedTuple):
    """A file of the set. `rows` leaves padding out, and a plan has no checksums yet.

    `facts` are empty, or there for each row. They travel from the writer by the receipts to samples.jsonl.
    """

    name: str
    rows: int
    checksum: str = ""
    facts: tuple[SampleExtras, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything but the samples that decides what a set holds. The mappings are JSON, and opaque here."""

    sample_shape: tuple[int, ...]
    dtype: str
    layout: str
    batch_size: int
    tail: Tail
    recipe: Mapping[str, Any]
    class_names: tuple[str, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    demo: bool = False
    subset: Subset | None = None

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype).newbyteorder("<")

    @property
    def row_bytes(self) -> int:
        return math.prod(self.sample_shape) * self.stored_dtype.itemsize

    def stored_rows(self, file: BatchFile) -> int:
        return self.batch_size if self.tail == "pad" else file.rows

    def file_bytes(self, file: BatchFile) -> int:
        return self.stored_rows(file) * self.row_bytes

    def to_json(self) -> dict[str, Any]:
        stored = dict(json.loads(json.dumps(asdict(self))))
        if self.subset is None:
            del stored["subset"]
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        settings = cls(
            sample_shape=tuple(_count(side, "sample_shape") for side in _field(stored, "sample_shape", list)),
            dtype=stored["dtype"],
            layout=_field(stored, "layout", str),
            batch_size=_count(stored["batch_size"], "batch_size"),
            tail=stored["tail"],
            recipe=_field(stored, "recipe", dict),
            class_names=tuple(map(str, _field(stored, "class_names", list))),
            versions=_field(stored, "versions", dict),
            demo=_field(stored, "demo", bool),
            subset=Subset.from_json(stored["subset"]) if "subset" in stored else None,
        )
        for name, known in (("dtype", DTYPES), ("tail", get_args(Tail))):
            if stored[name] not in known:
                raise ValueError(f"{name} is {stored[name]!r}")
        return settings


@dataclass(frozen=True)
class Contents:
    """The part that a plan and a manifest have in common."""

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
        files = tuple(
            BatchFile(
                valid_file_name(batch["file"]), _count(batch["rows"], "rows"), batch.get("checksum", "")
            )
            for batch in _field(stored, "batches", list)
        )
        if len({file.name for file in files}) < len(files):
            raise ValueError("a file is listed twice")
        if not files or files[-1].rows > settings.batch_size:
            raise ValueError("the last batch is missing, or larger than the batch size")
        if any(file.rows != settings.batch_size for file in files[:-1]):
            raise ValueError("a batch before the last is not full")
        skipped = tuple(
            Skipped(*(_field(sample, name, str) for name in Skipped._fields))
            for sample in _field(stored, "skipped", list)
        )
        return cls(settings, files, skipped)


class DamagedMetadataError(BinfeedError):
    pass


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report whatever is wrong with a metadata file as damage to that file."""
    try:
        yield
    except (FileNotFoundError, KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else getattr(error, "strerror", error)
        raise DamagedMetadataError(
            f"{path} is damaged: {cause}. Copy the set again, or preprocess again with --overwrite."
        ) from error
    except OSError as error:
        raise BinfeedError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def load_metadata(path: Path) -> dict[str, Any]:
    """A plan or a manifest, once its format is known to be ours."""
    with parsing(path):
        stored: dict[str, Any] = json.loads(path.read_bytes())
        version = _count(stored["format"], "format")
    if version > FORMAT:
        raise BinfeedError(
            f"{path} has format {version}, and this binfeed reads up to format {FORMAT}. Upgrade binfeed."
        )
    return stored


def _field(stored: Mapping[str, Any], name: str, kind: type) -> Any:
    if not isinstance(stored[name], kind):
        raise ValueError(f"{name} is not a {kind.__name__}")
    return stored[name]


def _count(value: object, name: str) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r}, not a positive whole number")
    return value


def valid_file_name(name: object) -> str:
    """Names are read and deleted inside the set, so none may lead anywhere else."""
    if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a .bin file in the set")
    return name
