"""Finds a run's samples again: in its stored set, or in the dataset that was streamed."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from binfeed.batches.options import WriteOptions
from binfeed.batches.reader import BatchSet, finished_manifest
from binfeed.batches.selection import Selection
from binfeed.batches.stream import FINGERPRINT
from binfeed.commands.preprocess import stream_set
from binfeed.commands.sources import open_source
from binfeed.core.doubts import accepting
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import silence
from binfeed.data.sources.options import SourceOptions
from binfeed.recipes.recipe import ImageRecipe
from binfeed.verdict.comparison.looks import random_order
from binfeed.verdict.run_folder import StoredRun


def find_set(stored: StoredRun) -> BatchSet | None:
    """Look for a run's set, as it was when the run was made."""
    find = _stored_set if stored.run.batch_set.streamed is None else _streamed_again
    for base in _bases(stored):
        with suppress(BinfeedError, OSError, TypeError, KeyError):
            if found := find(base, stored):
                return found
    return None


def _bases(stored: StoredRun) -> Iterator[Path]:
    """Yield the folders that a run's paths may begin at: here, or above the run.

    Listing a dataset is slow, so each is tried once, and only if all that it is read with is there. No run
    lies in its own dataset, which keeps `.` from standing for every folder up to the root.
    """
    info, folder, tried = stored.run.batch_set, Path(os.path.realpath(stored.folder)), set()
    others = [str(each.get("path")) for each in (info.streamed or {}).values() if isinstance(each, dict)]
    for base in (Path(), *folder.parents):
        if all(os.path.exists(base / path) for path in (info.path, *others)):
            paths = tuple(os.path.realpath(base / path) for path in (info.path, *others))
            if paths not in tried and not (info.streamed and folder.is_relative_to(paths[0])):
                tried.add(paths)
                yield base


def _stored_set(base: Path, stored: StoredRun) -> BatchSet | None:
    info = stored.run.batch_set
    batch_set = BatchSet(base / info.path, finished_manifest(base / info.path))
    if (looks := stored.run.looks) and looks.counts[-1] == batch_set.sample_count:
        batch_set = Selection(batch_set, random_order(looks)[: info.samples])
    is_same = batch_set.identity == info.identity and batch_set.sources  # which reads and checks them
    return batch_set if is_same else None


def _streamed_again(base: Path, stored: StoredRun) -> BatchSet | None:
    """Open the whole dataset, a sample a file. A config is code, so only a shipped one is loaded."""
    info = stored.run.batch_set
    origin = dict(info.streamed or {})
    fingerprint = origin.pop(FINGERPRINT)
    options = SourceOptions.from_json(origin, base)
    if options.config and (options.cfg_options or os.path.exists(options.config)):
        return None
    # The run has said all that listing it has to say.
    with silence(), accepting(caveat.name for caveat in stored.run.caveats):
        source = open_source(base / info.path, options)
        found = stream_set(
            source,
            recipe=info.parsed_recipe if isinstance(info.parsed_recipe, ImageRecipe) else None,
            batch_size=1,
            options=WriteOptions(on_error="skip"),
        )
    return found if (found.recipe, found.fingerprint(stored.sources)) == (info.recipe, fingerprint) else None
