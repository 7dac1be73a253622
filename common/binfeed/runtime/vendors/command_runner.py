"""The runner for a device that a command reaches. Batches go to it in portions, since it has little disk."""

import secrets
import shutil
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from binfeed.batches.copies import digests
from binfeed.batches.reader import BatchSet
from binfeed.core.cache import cache_path
from binfeed.core.doubts import gathering_caveats
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.files import writing
from binfeed.core.flags import flag_words
from binfeed.core.progress import Remarks, silence
from binfeed.core.publishing import Draft
from binfeed.core.speed import TimedBy
from binfeed.core.text import counted
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.backends.session import Arrays, BackendInfo
from binfeed.runtime.backends.timing import Speed
from binfeed.runtime.compatibility import check_fit, require_memory, require_tensor
from binfeed.runtime.models.input_quantisation import given_quantisation
from binfeed.runtime.models.model import Model, TensorSpec
from binfeed.runtime.models.model_file import total_bytes
from binfeed.runtime.runner import PendingSet, Runner
from binfeed.runtime.session_runner import RunOptions
from binfeed.runtime.vendors.command import Command, end_of_output
from binfeed.runtime.vendors.formats import Timings
from binfeed.runtime.vendors.freshness import Sent, doubt_unwritten
from binfeed.runtime.vendors.matching import (
    GIVE_THE_FOLDER,
    FoundOutputs,
    ReadOptions,
    Span,
    find_for_batches,
)
from binfeed.runtime.vendors.plain import TIMES
from binfeed.runtime.vendors.reading import (
    CHECK_THE_SET,
    OutputReader,
    as_the_model_states,
    proven_tool,
    read_outputs,
    read_timings,
)
from binfeed.runtime.views import Feed, filled, regroup

_KEPT_S, _KEPT_BYTES = 24 * 3600, 2_000_000_000
_DONE = "done"
_IN_OUR_WORDS = {
    "--dtype": "--output-dtype",
    "--shape": "--output-shape",
    CHECK_THE_SET: "",
    GIVE_THE_FOLDER: "",
}


class CommandRunner(Runner):
    """A model's file and the `command` that runs it, for the run in `folder`.

    Until the pass is over, the cache keeps each portion's outputs, so that a repeat after a fault resumes.
    """

    timed_by: TimedBy = "tool"

    def __init__(
        self,
        model: Model,
        source: Path,
        options: RunOptions,
        command: Command,
        folder: Path,
        remarks: Remarks,
    ) -> None:
        super().__init__(model, remarks)
        command.check()
        self._has_form = bool(command.layout or command.input_dtype or command.quantize)
        self.options = replace(options, converts=options.converts or self._has_form)
        self._command, self._source, self._folder = command, source, folder
        self._inputs: list[bytes] = []
        self._trial = b""
        self._readers: dict[str, OutputReader] = {}
        self._timings: list[Timings] = []
        self._resumed = self._kept_bytes = self._output_bytes = 0

    def rehearse(self, tensors: BatchSet | ImageRecipe | None) -> None:
        """Refuse a set, or the recipe that will make one, as far as the model's file tells what it takes."""
        if tensors is None or (spec := self._input(tensors)) is None:
            return
        require_tensor(self._source, tensors, self.model, spec, converts=self.options.converts)
        if spec.shape[0] and set(self.options.batch_sizes) - {spec.shape[0]}:
            raise UsageError(
                f"{self.model.name} has a fixed batch size of {spec.shape[0]}. Leave --batch-size out."
            )

    def _input(self, tensors: BatchSet | ImageRecipe) -> TensorSpec | None:
        """Give what the device takes, as the options say, else as the model's file does."""
        command = self._command
        if not self._has_form:
            return self.model.input
        if (recipe := tensors.image_recipe if isinstance(tensors, BatchSet) else tensors) is None:
            raise UsageError(
                "--layout, --dtype and --quantize are for pictures with a recipe. Leave them out."
            )
        quantisation = given_quantisation(command.quantize) if command.quantize else None
        shape = replace(recipe, layout=command.layout or recipe.layout).sample_shape
        dtype = np.dtype(command.input_dtype or ("int8" if quantisation else recipe.dtype))
        return TensorSpec("input", dtype, (None, *shape), quantisation)

    def open(self, samples: BatchSet | PendingSet, stack: ExitStack) -> None:
        self.rehearse(samples if isinstance(samples, BatchSet) else samples.recipe)
        command, model = self._command, self.model
        is_video = isinstance(samples, BatchSet) and samples.is_video
        fixed = model.input.shape[0] if model.input and not is_video else None
        self.batch_sizes = list(dict.fromkeys(self.options.batch_sizes)) or [fixed or samples.batch_size]
        self.model_bytes = total_bytes(model.files)
        self.took_another_output = bool(self.options.backend_options.output_name)
        self.info = BackendInfo(
            "command", command.device or "an unnamed device", "", command.precision or "unknown precision", {}
        )
        if "{model}" not in command.line:
            self.remarks.note(f"The command is not given {model.name}, so the device may run another model.")
        self._kept = cache_path(
            "portions", "run", [str(self._folder.resolve()), model.sha256, command.identity]
        )
        for other in self._kept.parent.iterdir():
            with suppress(OSError):
                if other.stat().st_mtime < time.time() - _KEPT_S:
                    shutil.rmtree(other)

    def examples(self, batch_set: BatchSet) -> Arrays:
        self._feed = feed = Feed(batch_set, ())
        if spec := self._input(batch_set):
            fit = check_fit(
                batch_set,
                self.model,
                spec,
                allow_mismatch=self.options.allow_mismatch,
                converts=self.options.converts,
            )
            self._feed = feed = Feed(batch_set, (), fit.conversion)
            self.mismatches = fit.mismatches
            for line in fit.notes:
                self.remarks.note(line)
        require_memory(feed, max(self.batch_sizes))
        size = self.batch_sizes[0]
        first = feed.first_rows(min(size, batch_set.sample_count))
        outputs, *_ = self._answers([first], 0, size, is_trial=True)
        self._output_bytes = sum(each[0].nbytes for each in outputs.values())
        # A device that answers otherwise now has changed in a way that the command does not show.
        self._trial = b"".join(digests(outputs.values()))
        return {name: each[0] for name, each in outputs.items()}

    def as_fed(self, samples: NDArray[Any]) -> NDArray[Any]:
        return self._feed.rows(samples)

    def outputs(
        self, batches: Iterator[NDArray[Any]], batch_size: int, first: int
    ) -> Generator[Arrays, None, None]:
        files = regroup(map(self.as_fed, batches), batch_size)
        for file in files:
            file_bytes = batch_size * (file[0].nbytes + self._output_bytes)
            portion = [file, *islice(files, max(0, self._command.portion_mb * 1_000_000 // file_bytes - 1))]
            yield from self._answers(portion, first, batch_size)
            first += sum(map(len, portion))

    def _answers(
        self, files: Sequence[NDArray[Any]], first: int, size: int, *, is_trial: bool = False
    ) -> list[Arrays]:
        """Give the outputs for these batches, whose first row is `first`."""
        self._inputs[first:] = digests(chain(*files))
        digest = xxhash.xxh3_128_hexdigest(
            b"".join([b"%d %d" % (first, size), self._trial, *self._inputs[first:]])
        )
        done = None if is_trial else next(self._kept.glob(f"{digest}-*/{_DONE}"), None)
        # The files are numbered from a random start, so that none that a device has kept can answer them.
        folder = done.parent if done else self._kept / f"{digest}-{10**9 + secrets.randbelow(10**9)}"
        number = int(folder.name.rpartition("-")[2])
        suffix = ".npy" if self._feed.batch_set.contents.files[0].name.endswith(".npy") else ".bin"
        spans = [
            Span(f"test_{number + place}{suffix}", first + place * size, len(file), size)
            for place, file in enumerate(files)
        ]
        try:
            if not done:
                self._call(
                    folder, {span.name: filled(file, size) for span, file in zip(spans, files, strict=True)}
                )
            outputs = self._read(folder / "outputs", spans, is_trial=is_trial)
        except BinfeedError as error:
            text = str(error)
            for theirs, ours in _IN_OUR_WORDS.items():
                text = text.replace(theirs, ours)
            way_out = f"Repeat the command to resume after {counted(first, 'sample')}." if first else ""
            error.args = ("\n".join(filter(None, [text.rstrip(), end_of_output(folder / "log"), way_out])),)
            raise
        self._resumed += sum(map(len, files)) if done else 0
        self._kept_bytes += sum(each.nbytes for arrays in outputs for each in arrays.values())
        with writing(folder):
            if is_trial or self._kept_bytes > _KEPT_BYTES:
                shutil.rmtree(folder)
            else:
                (folder / _DONE).touch()
        return outputs

    def _call(self, folder: Path, files: Arrays) -> None:
        places = {"model": self.model.files[0], "inputs": folder / "inputs", "outputs": folder / "outputs"}
        try:
            with writing(folder):
                for name in ("inputs", "outputs"):
                    places[name].mkdir(0o755, parents=True)
                for name, batch in files.items():
                    path = places["inputs"] / name
                    if name.endswith(".npy"):
                        np.save(path, batch)
                    else:
                        batch.tofile(path)
                    path.chmod(0o644)  # ais_bench refuses what a group may write
            with self.model.loading():
                self._command.call(places, folder / "log")
        finally:
            shutil.rmtree(places["inputs"], ignore_errors=True)

    def _read(self, folder: Path, spans: Sequence[Span], *, is_trial: bool) -> list[Arrays]:
        """Read a portion. The trial decides the outputs' types and shapes, and says what there is to say."""
        remarks = self.remarks if is_trial else Remarks()
        with nullcontext() if is_trial else silence():
            found = as_the_model_states(self._find(folder, spans, remarks), self.model)
            timings = read_timings(found, remarks)
        if timings and found.times and len(timings.call_ms) < len(spans):
            raise BinfeedError(
                f"{TIMES} has {counted(len(timings.call_ms), 'time')} for {counted(len(spans), 'file')}. "
                "Write each file's own milliseconds on a line."
            )
        names = [output.name or "scores" for output in found.outputs]
        if is_trial:
            batch_set = self._feed.batch_set
            self._readers = {
                name: OutputReader(found, output, batch_set, remarks)
                for name, output in zip(names, found.outputs, strict=True)
            }
            self.info = replace(self.info, name=proven_tool(found) or self.info.name)
        elif names != list(self._readers):
            raise BinfeedError(
                f"{folder} holds other outputs than the first batch had. Write them all each time."
            )
        elif timings:
            self._timings.append(timings)
        with gathering_caveats() as caveats:
            outputs: list[Arrays] = [
                {name: np.array(rows) for name, rows in each.items()}
                for each in read_outputs(found, self._readers)
            ]
        self.caveats += caveats
        return outputs

    def _find(self, folder: Path, spans: Sequence[Span], remarks: Remarks) -> FoundOutputs:
        command, name = self._command, self.options.backend_options.output_name
        options = ReadOptions(
            dtype=command.dtype, shape=command.shape, dequantize=command.dequantize, classes=command.classes
        )
        found = find_for_batches(folder, spans, options, remarks)
        if name and found.outputs[1:]:  # a lone output is taken whatever its name, which is the reference's
            return find_for_batches(folder, spans, replace(options, output_name=name), Remarks())
        return found

    def review_pass(self, outputs: Arrays, batch_size: int) -> None:
        is_quantised = next(iter(self._readers.values())).layout.dtype.kind != "f"
        sent = Sent(self._feed.batch_set.sources, batch_size, self._inputs)
        try:
            with gathering_caveats() as caveats:
                doubt_unwritten(list(outputs.values()), sent, is_quantised=is_quantised)
        except BinfeedError:
            shutil.rmtree(self._kept, ignore_errors=True)
            raise
        self.caveats += [each for each in caveats if each not in self.caveats]

    def speed(self, batch_size: int, draft: Draft) -> Speed | None:
        """Pool the device's own timings. The command's time includes the transfers, and is never one."""
        timings, self._timings = self._timings, []
        if not timings:
            self.remarks.note(
                "There are no timings. For some, have the command write times.txt among its outputs."
            )
            return None
        pooled = Timings.pooled(timings)
        self.timed_by = pooled.timed_by
        return pooled.speed

    def review(self) -> None:
        shutil.rmtree(self._kept, ignore_errors=True)
        if self._resumed:
            self.remarks.note(
                f"The outputs for {counted(self._resumed, 'sample')} are from an interrupted run of this "
                "command."
            )

    def flags(self) -> list[str]:
        return [
            *self._command.flags(),
            *("--batch-size", ",".join(map(str, self.batch_sizes))),
            *flag_words(self.options.backend_options),
            *(["--allow-mismatch"] if self.options.allow_mismatch else []),
            *(["--convert"] if self._feed.conversion and not self._has_form else []),
        ]
