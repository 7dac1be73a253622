"""Finds a run's samples again: in its stored set, or in the dataset that was streamed."""

import os
from contextlib import suppress
from pathlib import Path

from binfeed.batches.options import WriteOptions
from binfeed.batches.reader import BatchSet, finished_manifest
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import silence
from binfeed.evaluate.run import SetInfo
from binfeed.evaluate.run_folder import StoredRun
from binfeed.recipes.recipe import ImageRecipe
from binfeed.sources.options import SourceOptions
from binfeed.tasks.preprocess import stream_set
from binfeed.tasks.sources import open_source


def find_set(stored: StoredRun) -> BatchSet | None:
    """Look for a run's set. A relative path began where the run was made: here, or likely above the run."""
    info = stored.run.batch_set
    for base in (Path(), *Path(os.path.realpath(stored.folder)).parents):
        with suppress(BinfeedError, OSError, TypeError, KeyError):
            if found := (_stored_set if info.streamed is None else _streamed_again)(base, info):
                return found
    return None


def _stored_set(base: Path, info: SetInfo) -> BatchSet | None:
    batch_set = BatchSet(base / info.path, finished_manifest(base / info.path))
    is_same = batch_set.identity == info.identity and batch_set.sources  # which reads and checks them
    return batch_set if is_same else None


def _streamed_again(base: Path, info: SetInfo) -> BatchSet | None:
    """Open the whole dataset, a sample a file. A config is code, so only a shipped one is loaded."""
    options, recipe = SourceOptions.from_json(info.streamed or {}, base), ImageRecipe.from_json(info.recipe)
    if options.config and (options.cfg_options or os.path.exists(options.config)):
        return None
    with silence():  # the run has said all that listing it has to say
        source = open_source(base / info.path, options)
        found = stream_set(
            source,
            recipe=None if options.config else recipe,
            batch_size=1,
            options=WriteOptions(on_error="skip"),
        )
    return found if found.recipe == info.recipe else None
