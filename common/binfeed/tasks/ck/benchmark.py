"""bench-ck: CK's variables in, its result files and timer file out."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from binfeed.backends.base import Backend, BackendInfo, BackendOptions
from binfeed.backends.choose import open_backend
from binfeed.batches.reader import is_batch_set, open_batches
from binfeed.errors import BinfeedError
from binfeed.files import write_lines, writing
from binfeed.progress import note, progress, warn
from binfeed.recipes.image import ImageRecipe
from binfeed.tasks.ck import variables as ck
from binfeed.tasks.ck.fill_in import (
    CkOptions,
    choose_model,
    require_variables,
    with_images,
    without_overruled,
)
from binfeed.tasks.ck.fit import rows_to_feed, shape_to_build, warn_of_doubts
from binfeed.tasks.ck.results import class_scores, old_results, result_path, write_result
from binfeed.tasks.ck.settings import CkSettings, read_settings
from binfeed.tasks.ck.timer import TIMER_FILE, Prediction, Times, accuracy_keys, timing_keys, why_unscored
from binfeed.text import counted, some_names

_DEFAULT_RESULTS = "predictions"
_WITH_BACKGROUND = 1001


@dataclass(frozen=True, kw_only=True)
class CkRun:
    """`timer` is what `timer_file` holds. `model_type` is only what the environment says of the model."""

    model: str
    model_type: str | None
    backend: BackendInfo
    settings: CkSettings
    demo: bool
    timer: Mapping[str, Any]
    no_accuracy_reason: str | None
    results: Path
    timer_file: Path


def bench_ck(environment: Mapping[str, str], options: CkOptions, say: Callable[[str], None]) -> CkRun:
    """Deletes nothing until the model is loaded and fits. `say` gets a line a batch, unless silent."""
    given = ck.Variables(environment)
    options = without_overruled(options, given)
    given = given.filled({ck.MODEL: options.model, ck.BATCH_SIZE: options.batch_size})
    require_variables(given, options)
    model = choose_model(given, options.data)
    if options.data:
        given = with_images(given, options.data, model, options)
    settings = read_settings(given, whole_list=options.data is not None)
    made = open_batches(settings.folder) if is_batch_set(settings.folder) else None
    if made and (skipped := list(made.skipped)):
        note(f"{made.path} was written without {counted(len(skipped), 'image')}: {some_names(skipped)}.")
    warn_of_doubts(settings.loading, ImageRecipe.from_json(made.recipe) if made else None, model)
    results, timer_file = given.path(ck.RESULTS) or options.out / _DEFAULT_RESULTS, options.out / TIMER_FILE
    gpu = f"cuda:{given.count(ck.CUDA_DEVICE, 0, lowest=0)}" if given.found(ck.CUDA_DEVICE) else None
    backend_options = _backend_options(given, settings)
    sample_shape = shape_to_build(settings.loading, model)

    began = perf_counter()
    stale = old_results(results, [image.entry for image in settings.images])
    with open_backend(
        model,
        backend=options.backend,
        device=options.device or gpu,
        options=backend_options,
        sample_shape=sample_shape,
    ) as backend:
        loop = _Loop(settings, results, rows_to_feed(settings, model, backend.input))
        _clear(timer_file, stale)
        ready = perf_counter()
        loop.run(backend, say)
        info = backend.info
    loop.times.setup, loop.times.test = ready - began, perf_counter() - ready

    timer = timing_keys(loop.times, settings.batch_size)
    reason = why_unscored(settings, loop.class_count, loop.width, untrained=model.untrained)
    if reason is None:
        timer |= accuracy_keys(settings, loop.predictions, loop.times)
    write_lines(timer_file, [json.dumps(timer, indent=4, sort_keys=True)])
    return CkRun(
        model=model.name,
        model_type=given.text(ck.MODEL_TYPE),
        backend=info,
        settings=settings,
        demo=bool(made and made.demo),
        timer=timer,
        no_accuracy_reason=reason,
        results=results,
        timer_file=timer_file,
    )


def _backend_options(given: ck.Variables, settings: CkSettings) -> BackendOptions:
    plugin = given.path(ck.PLUGIN)
    if plugin and not plugin.is_file():
        raise BinfeedError(f"{given.found(ck.PLUGIN)} is {plugin}, which is not a file. Correct or unset it.")
    return BackendOptions(
        batch_sizes=(settings.padded_size or settings.batch_size,),
        output_name=given.text(ck.OUTPUT_NAME),
        last_output=True,
        plugins=(plugin,) if plugin else (),
    )


def _clear(timer_file: Path, results: list[Path]) -> None:
    """The old timer file goes first, so that it never stands beside another run's results."""
    with writing(timer_file):
        timer_file.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(timer_file.parent, os.W_OK):
        raise BinfeedError(f"Cannot write {timer_file}: its folder is not writable. Give -o another.")
    for path in (timer_file, *results):
        with writing(path):
            path.unlink(missing_ok=True)


@dataclass
class _Loop:
    """`rows` counts padding too. `width` is the model's outputs for an image, once it has run."""

    settings: CkSettings
    results: Path
    rows: int
    width: int = 0
    times: Times = field(default_factory=Times)
    predictions: list[Prediction] = field(default_factory=list)

    @property
    def class_count(self) -> int:
        return len(self.settings.class_names) or self.width - (self.width == _WITH_BACKGROUND)

    def run(self, backend: Backend, say: Callable[[str], None]) -> None:
        count = self.settings.batch_count
        if self.settings.silent:
            with progress("Classifying", count, "batches") as advance:
                for index in range(count):
                    self._run_batch(backend, index)
                    advance(1)
            return
        for index in range(count):
            self._run_batch(backend, index)
            loading, inference = self.times.loading[-1] * 1000, self.times.prediction[-1] * 1000
            say(f"[batch {index + 1} of {count}] loading={loading:.2f} ms, inference={inference:.2f} ms")

    def _run_batch(self, backend: Backend, index: int) -> None:
        settings, size = self.settings, self.settings.batch_size
        entries = [image.entry for image in settings.images[index * size : (index + 1) * size]]
        began = perf_counter()
        batch = settings.loading.batch([settings.folder / entry for entry in entries], self.rows)
        loaded = perf_counter()
        output = backend.run(batch)
        self.times.prediction.append(perf_counter() - loaded)
        self.times.loading.append(loaded - began)
        outputs = output.reshape(self.rows, -1)
        if index == 0:
            self._take_width(outputs.shape[1])
        for entry, values in zip(entries, outputs, strict=False):
            scores = class_scores(values, self.class_count, entry)
            write_result(result_path(self.results, entry), scores)
            self.predictions.append(Prediction.of(scores))

    def _take_width(self, width: int) -> None:
        self.width = width
        if width == 0:
            raise BinfeedError(f"The model's output is empty. Name another in {ck.OUTPUT_NAME[0]}.")
        if width == 1 and not self.settings.class_names:
            raise BinfeedError(
                f"The model gives a class's index, and not their number. Set {ck.CLASS_NAMES}."
            )
        if width > self.class_count + 1:
            warn(
                f"The model has {width:,} outputs. As in CK, the result files keep only the last "
                f"{self.class_count:,}, one for each class name. Check {ck.CLASS_NAMES}."
            )
