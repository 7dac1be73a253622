"""A batch set to the same set at another batch size, with no decoding."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from binfeed.batches.format import DROPPED, DamagedMetadataError, Record, Settings, Skipped, Tail
from binfeed.batches.lock import kept_from_writers
from binfeed.batches.manifest import Manifest, read_facts
from binfeed.batches.plan import Naming, file_namer, fingerprint_of, index_name, read_plan, read_sources
from binfeed.batches.reader import (
    BatchSet,
    finished_manifest,
    is_batch_set,
    open_batches,
    require_outside_sets,
)
from binfeed.batches.regroup import StoredRows
from binfeed.batches.writer import WriteOptions, write_set
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.progress import warn
from binfeed.core.text import counted, some_names
from binfeed.recipes.recipe import VIDEO
from binfeed.tasks.preprocess_images import Preprocessed
from binfeed.vendors.volo_labels import default_label_file, require_replaceable, write_label_file


def rebatch(
    source: Path,
    out: Path,
    *,
    batch_size: int,
    tail: Tail | None,
    naming: Naming | None,
    label_file: Path | None,
    options: WriteOptions,
) -> tuple[Preprocessed, Path | None]:
    """Also returns the label file, if one was written. `tail` and `naming` default to the set's own."""
    if Path(os.path.realpath(out)).is_relative_to(os.path.realpath(source)):
        raise UsageError(f"rebatch leaves {source} as it is. Give -o a folder outside it.")
    if not is_batch_set(out):
        require_outside_sets(out, "-o")
    with kept_from_writers(source):
        batch_set, manifest = open_batches(source), finished_manifest(source)
        old = manifest.contents
        is_video = old.settings.recipe.get("kind") == VIDEO
        naming = _naming(source, old.files[0].name, naming, is_video=is_video)
        if label_file and naming == "labels":
            raise UsageError("--label-file lists files named like test_0.bin. Add --naming index.")
        if label_file is None and not is_video and old.settings.recipe.get("name") == "volo":
            label_file = default_label_file(batch_size)
        if label_file:
            require_replaceable(label_file)
        settings = replace(old.settings, batch_size=batch_size, tail=tail or old.settings.tail)
        samples = read_facts(source, manifest)
        written = write_set(
            out,
            settings,
            _planned_records(source, manifest, [record for record, _ in samples]),
            StoredRows(source, old, samples),
            options,
            noun="video" if is_video else "image",
            file_name=file_namer(naming, batch_size),
            left_out=_left_out(batch_set, old.skipped, settings),
        )
    has_labels = label_file is not None and write_label_file(label_file, written)
    return Preprocessed(written, {}, "video" if is_video else "image"), label_file if has_labels else None


def _naming(source: Path, first_file: str, asked: Naming | None, *, is_video: bool) -> Naming:
    if not first_file.endswith(".bin"):
        raise BinfeedError(
            f"{source} is in CK's layout, which has a file for each image. "
            "Give --batch-size to bench-ck, or preprocess without --format ck."
        )
    if asked == "labels" and not is_video:
        raise UsageError(f"--naming labels is for video, and {source} holds images.")
    return asked or ("index" if first_file == index_name(0, ()) else "labels")


def _planned_records(source: Path, manifest: Manifest, stored: Sequence[Record]) -> list[Record]:
    """The dataset's own records, so that a preprocess command knows the new set as its own."""
    skipped = manifest.contents.skipped
    with suppress(DamagedMetadataError):
        records, plan = list(read_sources(source).values()), read_plan(source)
        absent = {sample.source for sample in skipped}
        present = [record[:2] for record in records if record.source not in absent]
        if fingerprint_of(records) == plan.fingerprint and present == [record[:2] for record in stored]:
            return records
    # A copy may hold only what readers need. Its identity then tells whether it has changed.
    stamp = int(manifest.identity[:15], 16)
    unknown = (Record(sample.source, None, 0, 0) for sample in skipped)
    return [record._replace(mtime_ns=stamp) for record in (*stored, *unknown)]


def _left_out(batch_set: BatchSet, skipped: Sequence[Skipped], settings: Settings) -> Sequence[Skipped]:
    """What the old set lacks, less the samples that the new plan drops by itself."""
    lost = [sample.source for sample in skipped if sample.kind == DROPPED]
    wanted = batch_set.sample_count + len(lost)
    if settings.tail == "drop":
        wanted -= wanted % settings.batch_size
    if wanted <= batch_set.sample_count:
        return [sample for sample in skipped if sample.kind != DROPPED]
    warn(
        f"--tail drop left {counted(len(lost), 'sample')} out of {batch_set.path}, and rebatch cannot bring "
        f"any back: {some_names(lost)}. Preprocessing at this batch size would give a larger set."
    )
    return skipped
