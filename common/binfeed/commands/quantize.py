"""quantize: a float model and a calibration set to an INT8 file, mended until it is close or should pass."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from binfeed.batches.reader import BatchSet, open_batches, require_outside_sets
from binfeed.batches.selection import Selection
from binfeed.commands.bench import BenchOptions, bench_job
from binfeed.commands.compare import compare_runs, paired
from binfeed.commands.evaluate import evaluate
from binfeed.commands.mending import Assessment, Search, Trial
from binfeed.core.decoding import NO_DECODING, Decoding
from binfeed.core.doubts import Caveat, accepting, doubt
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.files import replacing, writing
from binfeed.core.flags import flag_words
from binfeed.core.locks import holding, locked
from binfeed.core.ownership import ForeignFileError, require_replaceable
from binfeed.core.progress import Remarks, note, silence
from binfeed.core.text import counted, some_names
from binfeed.runtime.backends.choose import AUTO
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.collapse import Damage
from binfeed.runtime.compatibility import check_fit
from binfeed.runtime.models.calibration_samples import CALIBRATION_KEY, MISMATCH, fingerprints, shared_samples
from binfeed.runtime.models.int8 import Target
from binfeed.runtime.models.int8.quantiser import Quantiser, samples_metadata
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import Model, ModelOptions
from binfeed.runtime.models.model_file import total_bytes
from binfeed.runtime.models.onnx import CAVEATS_KEY, INT8_TARGET_KEY, RECIPE_KEY, read_onnx_file
from binfeed.runtime.race import speed_ups
from binfeed.runtime.session_runner import SessionRunner
from binfeed.verdict.comparison.forecast import is_out_of_reach, should_pass, why_unjudgeable
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.comparison.judge import judge
from binfeed.verdict.comparison.result import COMPARISON_FOLDER, Comparison
from binfeed.verdict.comparison.verdict import gates_in_force
from binfeed.verdict.run import Run
from binfeed.verdict.run_folder import RUN_FOLDER, read_run
from binfeed.verdict.tasks.choose import task_of_labels
from binfeed.verdict.tasks.task import CALIBRATION_OVERLAP, Closeness

REFERENCE, DEPLOYED, COMPARISON = "reference", "deployed", "comparison"

_COMMAND = "quantize"
_RUN_FOLDER, _COMPARISON_FOLDER = RUN_FOLDER.of(_COMMAND), COMPARISON_FOLDER.of(_COMMAND)
_TIME_BUDGET_S = 1.0
_ONE_IN, _MOST_HELD_OUT = 4, 100
_FEWEST_TO_HOLD_OUT = 16
_CLOSE_ERROR = 0.2


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    """quantize's options. Each field is the flag of its name."""

    calibration: Path
    model_options: ModelOptions
    target: Target
    method: str | None = None
    keep_float: Sequence[str] = ()
    batches: Path | None = None
    gates: Gates = field(default_factory=Gates)
    output_name: str | None = None
    allow_mismatch: bool = False
    decoding: Decoding = NO_DECODING


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """The file that was written, and what it is worth.

    Attributes:
        trial: Its method, and how it fared on the `held_out` of the `samples`.
        layers: How many nodes have weights, of which `int8_layers` are quantised.
        in_float: The nodes that were named, and then those found. `left_in_float` are the method's own.
        arithmetic: The share of the multiplications that is in INT8, but for those of `uncounted` nodes.
        speed_ups: Against the float model, on each backend at hand, for a CPU.
    """

    trial: Trial
    samples: int
    held_out: int
    layers: int
    int8_layers: int
    in_float: list[str]
    left_in_float: list[str]
    float_bytes: int
    arithmetic: float
    uncounted: list[str]
    speed_ups: dict[str, float]
    comparison: Comparison | None


def quantize(name: str, out: Path, options: QuantizeOptions) -> Quantized:
    """Write a model in INT8, by the best method and with the fewest layers in float that keep it close.

    Args:
        name: An ONNX file, or a model that can be exported to one.
        out: The .onnx file to write.
        options: With `batches`, layers stay in float until it should pass, and a verdict goes beside `out`.
    """
    flags = [
        *flag_words(replace(options.gates, task=None)),
        *(["--output-name"] if options.output_name else []),
    ]
    if flags and options.batches is None:
        raise UsageError(f"{flags[0]} needs samples to judge on. Give another set as --batches.")
    if out.suffix.lower() != ".onnx":
        raise UsageError(f"The output is {out}. Give a file name that ends in .onnx.")
    folder = out.with_name(f"{out.stem}-verdict")
    _require_places(out, folder, options)
    calibration = open_batches(options.calibration)
    judging = open_batches(options.batches) if options.batches else None
    model = find_model(name, options.model_options).for_input(
        str(calibration.dtype), calibration.sample_shape
    )
    caveats = [
        Caveat(MISMATCH, f"The calibration set does not fit in {each}.")
        for each in _mismatches(calibration, model, options)
    ]
    if judging:
        _mismatches(judging, model, options)  # its runs record them
        _require_other_samples(judging, calibration)
    file = model.onnx_file()
    if os.path.realpath(out) in map(os.path.realpath, file.files):
        raise BinfeedError(f"{out} is a file of the model itself. Choose another -o.")

    with _holding(out, folder, judged=judging is not None) as scratch:
        fitted, held = _split(calibration.sample_count)
        quantiser = Quantiser(file, Selection(calibration, fitted), options.target, options.keep_float)
        methods, path = quantiser.methods(options.method), scratch / out.name
        held_out = Selection(calibration, held, unlabelled=True)
        if judging:  # a forecast of its verdict needs every sample that there is
            gates = _run_reference(model, judging, folder, options)
            assess = _assessor(
                model, calibration, calibration, scratch, options, (gates, judging.sample_count)
            )
        else:
            assess = _assessor(model, calibration, held_out, scratch, options)
        search = Search(quantiser, held_out, path, assess)
        # An untrained model has no answers to lose.
        trial = search.best(methods, mends=not model.untrained, at_any_size=judging is not None)
        if trial.damage.collapsed and not model.untrained:
            caveats.append(_doubt_collapse(trial.damage))
        layers = quantiser.write(
            path, trial.method, trial.kept, _metadata(model, calibration, caveats, options)
        )
        int8 = replace(find_model(str(path)), name=str(out))
        speeds = speed_ups(find_model(str(file.path)), int8, held_out) if options.target == "cpu" else {}
        if judging:
            note(f"Running the INT8 model on {judging.path}.")
            _run(int8, judging, folder / DEPLOYED, options, backend=AUTO)

        _require_places(out, folder, options)  # which may have been taken meanwhile
        with suppress(ForeignFileError):
            if (folder / COMPARISON).is_dir():
                _COMPARISON_FOLDER.withdraw(folder / COMPARISON)  # it was on the file that is now replaced
        with replacing(out) as published:
            shutil.move(path, published)
        comparison = None
        if judging:
            runs = folder / REFERENCE, folder / DEPLOYED
            comparison = compare_runs(*runs, options.gates, out=folder / COMPARISON, made_by=_COMMAND)
    in_float = list(dict.fromkeys([*options.keep_float, *trial.kept]))
    return Quantized(
        trial=trial,
        samples=calibration.sample_count,
        held_out=len(held) if held != fitted and not judging else 0,
        layers=len(quantiser.weighted),
        int8_layers=len(layers),
        in_float=in_float,
        left_in_float=[each for each in quantiser.weighted if each not in (*layers, *in_float)],
        float_bytes=total_bytes(file.files),
        arithmetic=sum(map(quantiser.multiplications.__getitem__, layers))
        / sum(quantiser.multiplications.values()),
        uncounted=quantiser.uncounted,
        speed_ups=speeds,
        comparison=comparison,
    )


def _split(count: int) -> tuple[list[int], list[int]]:
    """Give the rows to calibrate on, and those to try files on. Few samples must serve for both."""
    if count < _FEWEST_TO_HOLD_OUT:
        return list(range(count)), list(range(count))
    step = max(_ONE_IN, -(-count // _MOST_HELD_OUT))
    return [row for row in range(count) if row % step != 1], list(range(1, count, step))


def _metadata(
    model: Model, calibration: BatchSet, caveats: Sequence[Caveat], options: QuantizeOptions
) -> dict[str, str]:
    metadata = {CALIBRATION_KEY: json.dumps(str(options.calibration)), **samples_metadata(calibration)}
    if model.recipe and options.model_options.recipe_flags():
        metadata[RECIPE_KEY] = json.dumps(model.recipe.to_json())
    if caveats:
        metadata[CAVEATS_KEY] = json.dumps(list(map(asdict, caveats)))
    return metadata


def _run_reference(model: Model, judging: BatchSet, folder: Path, options: QuantizeOptions) -> Gates:
    """Run the float model on the samples that will judge. Give the gates in force, if those can judge."""
    _COMPARISON_FOLDER.withdraw(folder / COMPARISON)  # so that a failure leaves no earlier PASS
    note(f"Running the float model on {judging.path}.")
    run = _run(model, judging, folder / REFERENCE, options, model_options=options.model_options)
    stored = read_run(folder / REFERENCE)
    pairing = paired(stored, stored, options.gates)
    judged = judge(pairing, run.results[0].batch_size)
    if cause := why_unjudgeable(options.gates, pairing, judged):
        raise BinfeedError(" ".join([f"{judging.path} could give no verdict: {cause}.", *run.doubts]))
    gates, figure = gates_in_force(options.gates, pairing), judged.row.figure
    if gates.max_drop is not None and figure and is_out_of_reach(figure, gates.max_drop):
        note(
            f"{counted(judging.sample_count, 'sample')} can hardly rule out a drop of {gates.max_drop:g} in "
            f"{figure.kind.title}, even with none lost. Judge on more samples, or raise --max-drop."
        )
    return replace(gates, task=pairing.task.name)


def _assessor(
    model: Model,
    calibration: BatchSet,
    samples: BatchSet,
    scratch: Path,
    options: QuantizeOptions,
    verdict: tuple[Gates, int] | None = None,
) -> Callable[[Path], Assessment] | None:
    """Give a function that holds a file against the float model, or None where no task or gate says how.

    Args:
        samples: Those of the `calibration` set to run.
        verdict: The gates that will judge the file, and on how many samples.
    """
    file, is_named = model.onnx_file(), options.gates.replace_default
    batch_size, gates = file.inputs[0].shape[0] or 1, verdict[0] if verdict else options.gates
    options = replace(options, gates=gates)

    def tried(path: Path, name: str) -> Path:
        # The set fits the model, whose recipe flags may have changed. A trial only guides the search.
        quick: dict[str, Any] = {"batch_sizes": (batch_size,), "allow_mismatch": True, "is_trial": True}
        with silence(), accepting([CALIBRATION_OVERLAP]):
            _run(find_model(str(path)), samples, scratch / name, options, **quick)
        return scratch / name

    try:
        reference = read_run(tried(file.path, REFERENCE))
    except BinfeedError:
        if gates.task or options.decoding != NO_DECODING:
            raise
        return None  # a graph need not give a row for each sample to be quantised
    if not reference.run.task_is_stated:
        gates = replace(
            gates, task=task_of_labels(calibration.targets, reference.outputs[batch_size][0]).name
        )
        if gates.task == "tensor":
            return None

    def assess(path: Path) -> Assessment:
        pairing = paired(reference, read_run(tried(path, DEPLOYED)), gates)
        judged = judge(pairing, batch_size)
        closeness = pairing.task.closeness(judged.pair, judged.findings)
        if closeness is None:
            error = judged.row.outputs.worst_error if judged.row.outputs else 1.0
            closeness = Closeness(error, _CLOSE_ERROR, f"the largest relative error is {error:.3g}")
        holds = should_pass(gates, judged, verdict[1]) if verdict else None
        is_close = closeness.loss <= closeness.limit
        return Assessment(closeness, is_close if holds is None else holds and (is_named or is_close))

    return assess


@contextmanager
def _holding(out: Path, folder: Path, *, judged: bool) -> Iterator[Path]:
    """Keep other runs from the file and its verdict's folder, and yield a hidden folder for trials."""
    real = Path(os.path.realpath(out))
    scratch = real.with_name(f".{real.stem}.binfeed-trials")
    with ExitStack() as stack:
        with writing(out):
            scratch.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(out, scratch, os.O_RDONLY | os.O_DIRECTORY))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        if judged or folder.is_dir():
            stack.enter_context(holding(folder))
        (scratch / "trials").mkdir(exist_ok=True)  # no run is written directly in a locked folder
        yield scratch / "trials"


def _doubt_collapse(damage: Damage) -> Caveat:
    finding = f"The INT8 model has collapsed: on {counted(damage.samples, 'calibration sample')}, {damage}."
    way_out = "No choice of layers mends it. Calibrate on more varied samples, run the model in float"
    return doubt("collapse", finding, way_out)


def _run(
    model: Model,
    batch_set: BatchSet,
    folder: Path,
    options: QuantizeOptions,
    *,
    is_trial: bool = False,
    **changes: Any,
) -> Run:
    """Bench a model without TF32, on ONNX Runtime unless the `changes` to its options say otherwise."""
    bench = BenchOptions(
        backend="onnxruntime",
        device="cpu" if options.target == "cpu" else None,
        backend_options=BackendOptions(tf32=False, output_name=options.output_name),
        time_budget_s=_TIME_BUDGET_S,
        allow_mismatch=options.allow_mismatch,
        task=options.gates.task,
        decoding=options.decoding,
    )
    bench = replace(bench, **changes).for_model(model)
    job = bench_job(
        SessionRunner(model, batch_set.path, bench, Remarks()), batch_set.path, bench, folder, _COMMAND
    )
    job = replace(job, is_trial=is_trial, keeps_outputs=options.gates.need_raw_outputs)
    [run] = evaluate(batch_set, bench.task, [job])
    return run


def _require_places(out: Path, folder: Path, options: QuantizeOptions) -> None:
    require_outside_sets(out, "-o")
    require_replaceable(
        [out],
        lambda path: INT8_TARGET_KEY in read_onnx_file(path).metadata,
        what="a model that binfeed quantised",
        way_out="Move it, or choose another -o.",
    )
    if options.batches:
        require_outside_sets(folder, "-o")
        for name in (REFERENCE, DEPLOYED):
            _RUN_FOLDER.require_free(folder / name)
        _COMPARISON_FOLDER.require_free(folder / COMPARISON)


def _mismatches(batch_set: BatchSet, model: Model, options: QuantizeOptions) -> list[str]:
    """Refuse a set that does not fit the model, and give what --allow-mismatch has let through."""
    if model.input is None:
        return []
    return check_fit(batch_set, model, model.input, allow_mismatch=options.allow_mismatch).mismatches


def _require_other_samples(judging: BatchSet, calibration: BatchSet) -> None:
    if shared := shared_samples(fingerprints(calibration), judging):
        raise BinfeedError(
            f"{calibration.path} shares {counted(len(shared), 'sample')} with {judging.path} "
            f"({some_names(shared)}), so the file would be judged on samples that it was fitted to. "
            "Give --calibration other samples, or leave --batches and its gates out."
        )
