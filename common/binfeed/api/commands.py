"""bench, compare and validate as functions, which print nothing unless asked and never exit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, Unpack

from binfeed.api.keywords import (
    AnyPath,
    BenchKeywords,
    CompareKeywords,
    ValidateKeywords,
    listing_keywords,
    parse,
)
from binfeed.api.results import ComparisonResult, RunResult, comparison_result, folder_of, run_result
from binfeed.batches.reader import BatchSet
from binfeed.cli.command import say, system_errors_explained
from binfeed.cli.summary import verify_summary
from binfeed.core.doubts import accepting
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.progress import captured_warnings, silence, warn, without_repeats
from binfeed.evaluate.loadgen import LoadOptions
from binfeed.models.live import BatchFunction, FunctionModel, live_model
from binfeed.models.model import Model
from binfeed.reports.comparison import comparison_summary
from binfeed.reports.run import results_summary
from binfeed.tasks import bench as benching
from binfeed.tasks import compare as comparing
from binfeed.tasks import validate as validating
from binfeed.tasks.verify_dataset import Report

AnyModel = AnyPath | BatchFunction
Shown = TypeVar("Shown")


@listing_keywords
def bench(
    source: AnyPath | BatchSet,
    model: AnyModel | None = None,
    *,
    verbose: bool = False,
    **options: Unpack[BenchKeywords],
) -> RunResult:
    """Measure a model's accuracy and speed on a batch set or a dataset, and write the run's folder.

    `model` is whatever --model takes, a torch.nn.Module, or a function from a NumPy batch to its outputs.
    The options are the flags that `binfeed bench --help` explains. Every fault raises BinfeedError.
    """
    with _as_a_call(verbose) as warnings:
        values = parse("bench", [_path_of(source)], options)
        values.pop("model")
        found = None if model is None else _model(model, values)
        target, out, work_dir = values.pop("source"), values.pop("out"), values.pop("work_dir")
        load = LoadOptions(scenario=values.pop("scenario"), max_latency_ms=values.pop("max_latency_ms"))
        with accepting(values.pop("accept")):
            asked = benching.BenchOptions(load=load, **values)
            benched = benching.bench(target, found, asked, out=out, work_dir=work_dir)
        result = run_result(benched.run, benched.folder, warnings)
    return _shown(result, verbose)


@listing_keywords
def compare(
    reference: AnyPath | RunResult,
    run: AnyPath | RunResult,
    *,
    verbose: bool = False,
    **options: Unpack[CompareKeywords],
) -> ComparisonResult:
    """Judge a run against a reference, sample by sample. Each is a run's folder, or a result of `bench`.

    The options are the flags that `binfeed compare --help` explains. A FAIL is returned, not raised.
    """
    with _as_a_call(verbose) as warnings:
        values = parse("compare", [_path_of(reference), _path_of(run)], options)
        with accepting(values.pop("accept")):
            comparison = comparing.compare(**values)
        result = comparison_result(comparison, comparison_summary(comparison), warnings)
    return _shown(result, verbose)


@listing_keywords
def validate(
    source: AnyPath | BatchSet,
    model: AnyModel,
    *,
    reference: AnyModel | None = None,
    verbose: bool = False,
    **options: Unpack[ValidateKeywords],
) -> ComparisonResult:
    """Judge a port against its reference on a dataset or a batch set: verify, preprocess, run both, compare.

    Both take what `bench` does as a model. A PyTorch model alone is exported, and is its own reference.
    The options are the flags that `binfeed validate --help` explains. A FAIL is returned, not raised.
    """
    reports: list[Report] = []
    with _as_a_call(verbose) as warnings:
        values = parse("validate", [_path_of(source)], {**options, "model": "given apart"})
        del values["model"], values["reference"]
        port = _model(model, values)
        original = None if reference is None else _model(reference, {})
        target, out, accept = values.pop("source"), values.pop("out"), values.pop("accept")
        own = {name: values.pop(name) for name in ("on_error", "gates")}
        asked = validating.ValidateOptions(bench=benching.BenchOptions(**values), reference=original, **own)
        try:
            with accepting(accept):
                validated = validating.validate(target, port, out, asked, reports.append)
        except BinfeedError as error:
            error.args = ("\n".join([*_faults(reports), str(error)]),)  # the command prints them before it
            raise
        summary = comparison_summary(validated.comparison, results=results_summary(validated.deployed.run))
        lines = [*map(verify_summary, reports), summary, f"One page: {validated.page}"]
        result = comparison_result(validated.comparison, "\n".join(lines), [*_faults(reports), *warnings])
    return _shown(result, verbose)


@contextmanager
def _as_a_call(verbose: bool) -> Iterator[list[str]]:
    """Yield the list that gathers the warnings, which a `verbose` call shows at its end."""
    warnings: list[str] = []
    with nullcontext() if verbose else silence(), without_repeats(), system_errors_explained():
        try:
            with captured_warnings() as warnings:
                yield warnings
        finally:
            for warning in warnings:
                warn(warning)


def _shown(result: Shown, verbose: bool) -> Shown:
    if verbose:
        say(str(result))
    return result


def _faults(reports: list[Report]) -> list[str]:
    return [verify_summary(report) for report in reports if not report.ok]


def _path_of(given: AnyPath | BatchSet | RunResult) -> AnyPath:
    if isinstance(given, BatchSet):
        return given.path
    if isinstance(given, RunResult):
        return folder_of(given)
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"Samples and runs are read from disk. Give a path, not a {type(given).__name__}.")
    return given


def _model(given: AnyModel, values: dict[str, Any]) -> str | Model:
    """Give a model's name, or a model of the object. A function takes the device out of `values`."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    model = live_model(given)
    return model.on_device(values.pop("device", None)) if isinstance(model, FunctionModel) else model
