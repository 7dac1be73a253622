"""bench: a batch set or a dataset, and a model, to a run."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, Unpack

from binfeed.batches.options import WriteOptions
from binfeed.batches.reader import BatchSet
from binfeed.batches.subset import Subset
from binfeed.commands.evaluate import evaluate
from binfeed.commands.inputs import AnyModel, SetMaker, choose_model, given_model, given_set, open_dataset
from binfeed.commands.keywords import AnyPath, BenchKeywords
from binfeed.commands.recorder import Job
from binfeed.commands.results import RunResult, path_of, run_result
from binfeed.commands.settings import (
    WITHOUT_A_DEVICE,
    Values,
    backend_options_of,
    command_of,
    decoding_of,
    model_options_of,
    source_options_of,
    subset_of,
)
from binfeed.core.decoding import NO_DECODING, Decoding
from binfeed.core.doubts import accepting
from binfeed.core.errors import BinfeedError
from binfeed.core.flags import flag_words, from_keywords
from binfeed.core.options import read_options
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks
from binfeed.data.sources.options import NO_OPTIONS, SourceOptions
from binfeed.recipes.catalog import TIMM_PREFIX, named_for_its_steps
from binfeed.runtime.backends.choose import AUTO
from binfeed.runtime.loadgen import LoadOptions
from binfeed.runtime.models.model import Model, ModelOptions
from binfeed.runtime.runner import PendingSet
from binfeed.runtime.session_runner import RunOptions, SessionRunner
from binfeed.runtime.vendors.command import Command
from binfeed.runtime.vendors.command_runner import CommandRunner
from binfeed.verdict.run_folder import REPORT, load_record
from binfeed.verdict.tasks.choose import decoding_task

_LONGEST_NAME_PART = 48


@dataclass(frozen=True, kw_only=True)
class BenchOptions(RunOptions):
    """Also what goes with the model's name, and which of a dataset's samples to take."""

    model_options: ModelOptions = field(default_factory=ModelOptions)
    task: str | None = None
    decoding: Decoding = NO_DECODING
    source_options: SourceOptions = NO_OPTIONS
    subset: Subset | None = None
    stream: bool = False
    command: Command | None = None

    @classmethod
    def of(cls, values: Values, **more: Any) -> Self:
        """Gather the values of bench's or validate's options, with `more` fields."""
        if command := command_of(values):
            values = {**values, **WITHOUT_A_DEVICE}
        return cls(
            command=command,
            model_options=model_options_of(values),
            task=values["task"],
            decoding=decoding_of(values),
            backend=values["backend"],
            device=values["device"],
            backend_options=backend_options_of(values),
            batch_sizes=values["batch_size"] or (),
            time_budget_s=values["time_budget"],
            allow_mismatch=values["allow_mismatch"],
            source_options=source_options_of({**values, "cfg_options": ()}),  # those are the model's
            subset=subset_of(values),
            stream=values["stream"],
            **more,
        )

    def for_model(self, model: Model) -> Self:
        """Let the model's outputs have any length if they go to a decoder, and its kind have its input."""
        choices = self.backend_options
        decodes = decoding_task(self.task, None if choices.output_name else model.task, self.decoding)
        choices = replace(choices, any_length=decodes is not None)
        return replace(self, backend_options=choices, converts=self.converts or model.always_converts)

    def dataset_flags(self) -> list[str]:
        """Give the words that say how to read a dataset."""
        subset = self.subset.flags() if self.subset else []
        return [*self.source_options.flags(), *subset, *(["--stream"] if self.stream else [])]


def bench(
    source: AnyPath | BatchSet, model: AnyModel | None = None, **options: Unpack[BenchKeywords]
) -> RunResult:
    """Measure a model's accuracy and speed, and write the run's folder. Every fault raises BinfeedError.

    Args:
        source: A batch set, or a dataset to make one from.
        model: A name or a file, a torch.nn.Module, or a function from a NumPy batch to its outputs.
    """
    values = read_options(BenchKeywords, options)
    with accepting(values["accept"]):
        named = None if model is None and values["run"] is None else given_model(model or "", values)
        settings = BenchOptions.of(
            values, load=from_keywords(LoadOptions, values), converts=values["convert"]
        )
        return _bench(path_of(source), named, settings, values["out"], values["work_dir"])


def _bench(
    target: Path, model_name: str | Model | None, options: BenchOptions, out: Path | None, work_dir: Path
) -> RunResult:
    batch_set = given_set(target, options.dataset_flags())
    model = choose_model(model_name, options.model_options, batch_set)
    data = batch_set or open_dataset(target, options.source_options, model, options.model_options)
    if batch_set is None and not options.stream:
        require_outside(target, work_dir, "--work-dir")
    folder = out or _default_folder(work_dir / "runs", target, model, options)
    require_outside(target, folder, "-o" if out else "--work-dir")
    samples = _own_set(data, model, options, work_dir / "batches") if isinstance(data, SetMaker) else data
    job = bench_job(runner_for(model, target, options, folder, Remarks()), target, options, folder, "bench")
    [run] = evaluate(samples, options.task, [job])
    return run_result(run, folder)


def runner_for(
    model: Model, target: Path, options: BenchOptions, folder: Path, remarks: Remarks
) -> SessionRunner | CommandRunner:
    if options.command:
        return CommandRunner(model, target, options.for_model(model), options.command, folder, remarks)
    return SessionRunner(model, target, options.for_model(model), remarks)


def bench_job(
    runner: SessionRunner | CommandRunner, target: Path, options: BenchOptions, folder: Path, made_by: str
) -> Job:
    """Describe a run that `binfeed bench` would repeat on `target`, given these model and dataset options."""
    model = runner.model
    untrained = model.untrained and model.is_original  # a file says so itself
    command: list[str | Path] = [
        *("binfeed", "bench", target, "--model", model.name),
        *options.dataset_flags(),
        *replace(options.model_options, untrained=untrained).flags(),
        *(["--task", options.task] if options.task else []),
    ]
    key = _inputs_key(target, model, replace(options, backend_options=runner.options.backend_options))
    has_class_map = options.source_options.has_class_map
    return Job(
        runner=runner,
        folder=folder,
        made_by=made_by,
        command=command,
        inputs_key=key,
        has_class_map=has_class_map,
        decoding=options.decoding,
    )


def require_not_replaced(calibration: Path | None, own_set: Path) -> None:
    """Refuse a --calibration set that lies where the command is about to write its own."""
    if calibration and os.path.realpath(calibration) == os.path.realpath(own_set):
        raise BinfeedError(
            f"{calibration} is where this command puts the samples that it measures, so it cannot be "
            "--calibration too. Preprocess other samples into a folder of their own."
        )


def _own_set(data: SetMaker, model: Model, options: BenchOptions, parent: Path) -> BatchSet | PendingSet:
    """Preprocess a dataset under `parent`, or stream it: later, if its recipe tells the tensors' shape."""
    recipe = data.recipe
    name = _folder_name(
        data.source.path.resolve().name,
        _subset_name(options.subset),
        named_for_its_steps(recipe).name.removeprefix(TIMM_PREFIX) if recipe else model.short_name,
        "uint8" if recipe and recipe.dtype == "uint8" else None,
        f"changed-{_short_hash([recipe.name, *recipe.change_flags])}" if recipe and recipe.changed else None,
    )

    def make() -> BatchSet:
        if options.stream:
            return data.stream(WriteOptions(subset=options.subset))
        way_out = "run that, then bench the set that it writes."
        require_not_replaced(options.backend_options.calibration, parent / name)
        writing = WriteOptions(subset=options.subset, made_by="bench")
        return data.preprocess(parent / name, writing, way_out=way_out)

    return PendingSet(recipe, data.source.usual_batch_size(), make) if recipe else make()


def _default_folder(parent: Path, target: Path, model: Model, options: BenchOptions) -> Path:
    """Name a run after what was asked for, so that runs to be compared lie side by side."""
    checkpoint, choices = options.model_options.checkpoint, options.backend_options
    name = _folder_name(
        target.resolve().name,
        _subset_name(options.subset),
        model.short_name,
        checkpoint.stem if checkpoint else None,
        "untrained" if model.untrained else None,
        None if options.backend == AUTO else options.backend,
        options.device,
        (options.command.device or "command") if options.command else None,
        choices.precision,
        f"keep{len(choices.keep_float)}" if choices.keep_float else None,
        None if choices.tf32 else "no-tf32",
        None if choices.dla_core is None else f"dla{choices.dla_core}",
        choices.output_name,
        options.load.scenario,
    )
    key = _inputs_key(target, model, options)
    with suppress(BinfeedError):
        # fp32/model.onnx and int8/model.onnx have one name, and neither run is to replace the other.
        if load_record(parent / name / REPORT, "").get("inputs_key") not in (None, key):
            return parent / f"{name}-{key}"
    return parent / name


def _inputs_key(target: Path, model: Model, options: BenchOptions) -> str:
    """Hash where the data, the model and its weights lie, and the options that change what they mean."""
    if model.is_live:  # two objects of one name may differ in any way, so neither run replaces the other
        return os.urandom(4).hex()
    file = model.name if os.path.exists(model.name) else model.name.rpartition(":")[0]  # as in net.py:Net
    checkpoint, calibration = options.model_options.checkpoint, options.backend_options.calibration
    paths = target, checkpoint, file if os.path.exists(file) else None, calibration
    others = replace(options.model_options, checkpoint=None, cfg_options=(), untrained=False).flags()
    words = [*(os.path.abspath(path) for path in paths if path), *options.model_options.cfg_options, *others]
    words += flag_words(options.command) if options.command else []
    of_a_detector = [*flag_words(options.decoding), *options.backend_options.inputs]
    read_as = replace(options, stream=False).dataset_flags()  # streamed or not, it is the same run
    return _short_hash([*words, *sorted(options.backend_options.keep_float), *read_as, *of_a_detector])


def _short_hash(words: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:8]


def _subset_name(subset: Subset | None) -> str | None:
    """Give `limit100-seed0`, so that a subset's batches and run never replace the whole dataset's."""
    return "".join(subset.flags()).replace("--", "-") if subset else None


def _folder_name(*parts: str | None) -> str:
    plain = (re.sub(r"[^\w.-]+", "_", part).strip(".-") for part in parts if part)
    return "-".join(part.encode()[:_LONGEST_NAME_PART].decode(errors="ignore") for part in plain if part)
