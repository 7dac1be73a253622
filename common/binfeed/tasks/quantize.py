"""quantize: a float model and a calibration set to an INT8 file, mended until it should pass."""

import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from binfeed.backends.choose import AUTO
from binfeed.backends.session import BackendOptions
from binfeed.batches.reader import BatchSet, open_batches, require_outside_sets
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.ownership import require_replaceable
from binfeed.core.progress import Remarks, captured_warnings, note, warn
from binfeed.core.text import counted, some_names
from binfeed.evaluate.comparison.align import pair_runs
from binfeed.evaluate.comparison.gates import Gates
from binfeed.evaluate.comparison.judge import judge
from binfeed.evaluate.comparison.result import COMPARISON_FOLDER, Comparison
from binfeed.evaluate.compatibility import check_fit
from binfeed.evaluate.layers import rank_layers, spread_samples
from binfeed.evaluate.metrics.classification import DEFAULT_MAX_DROP
from binfeed.evaluate.metrics.statistics import Pairs, verdict
from binfeed.evaluate.run import Run
from binfeed.evaluate.run_folder import RUN_FOLDER, read_run
from binfeed.models.calibration_samples import fingerprints, shared_samples
from binfeed.models.int8 import Calibrated, Target
from binfeed.models.kinds import find_model
from binfeed.models.model import Model, ModelOptions
from binfeed.models.onnx import INT8_TARGET_KEY, OnnxFile, read_onnx_file
from binfeed.tasks.bench import BenchOptions, run_model
from binfeed.tasks.compare import compare

REFERENCE, DEPLOYED, COMPARISON = "reference", "deployed", "comparison"

_TIME_BUDGET_S = 1.0
_MOST_TO_PRUNE = 8  # each costs a pass over the calibration samples


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    """Each field is the flag of its name."""

    calibration: Path
    model_options: ModelOptions
    target: Target
    keep_float: Sequence[str]
    batches: Path | None
    max_drop: float | None


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """`in_float` are the nodes that were named, and then those that the search found."""

    int8_layers: int
    layers: int
    in_float: list[str]
    samples: int
    comparison: Comparison | None


def quantize(name: str, out: Path, options: QuantizeOptions) -> Quantized:
    """Write `out`. With `options.batches`, the runs and their comparison go into a folder beside it."""
    folder = out.with_name(f"{out.stem}-verdict") if out.name else out
    _require_places(out, folder, options)
    calibration = open_batches(options.calibration)
    judging = open_batches(options.batches) if options.batches else None
    model = find_model(name, options.model_options).for_input(
        str(calibration.dtype), calibration.sample_shape
    )
    for batch_set in filter(None, (calibration, judging)):
        _require_fit(batch_set, model)
    if judging and (judging.labels is None or model.untrained):
        cause = f"{model.name} is untrained" if model.untrained else f"{judging.path} has no labels"
        raise BinfeedError(
            f"--max-drop needs a top-1, and {cause}. Leave --batches out, bench both models, and compare "
            "the runs with --min-agreement."
        )
    if judging and (shared := shared_samples(fingerprints(calibration), judging)):
        raise BinfeedError(
            f"{calibration.path} shares {counted(len(shared), 'sample')} with {judging.path} "
            f"({some_names(shared)}), so the file would be judged on samples that it was fitted to. "
            "Give --calibration other samples, or leave --batches and --max-drop out."
        )
    file = model.onnx_file()
    calibrated = Calibrated(file, calibration, options.keep_float)

    found: Sequence[str] = ()
    max_drop = DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop
    if judging:
        COMPARISON_FOLDER.withdraw(folder / COMPARISON)  # so that a failure leaves no earlier PASS
        note(f"Running the float model on {judging.path}.")
        reference = _run(model, judging, folder / REFERENCE, options.target)
        if reference.results[0].top1 is None:
            raise BinfeedError(
                f"--max-drop needs a top-1, and {reference.no_accuracy_reason}. Leave --batches out."
            )
        with tempfile.TemporaryDirectory(prefix=".binfeed-", dir=folder) as scratch:
            search = _Search(file, calibrated, calibration, options.target, Path(scratch))
            found = search.layers_to_keep(judging.sample_count, max_drop / 100)
    elif (folder / COMPARISON).is_dir():
        COMPARISON_FOLDER.withdraw(folder / COMPARISON)  # it was on the file that is now replaced
    calibrated.write(out, options.target, found)

    comparison = None
    if judging:
        note(f"Running the INT8 model on {judging.path}.")
        _run(find_model(str(out)), judging, folder / DEPLOYED, options.target, backend=AUTO)
        gates = Gates(max_drop=max_drop)
        comparison = compare(folder / REFERENCE, folder / DEPLOYED, gates, out=folder / COMPARISON)
    in_float = list(dict.fromkeys([*options.keep_float, *found]))
    return Quantized(
        int8_layers=len(set(calibrated.layers) - set(in_float)),
        layers=len(calibrated.layers),
        in_float=in_float,
        samples=calibration.sample_count,
        comparison=comparison,
    )


class _Search:
    """Tries INT8 files on the calibration samples, and never on those that will judge the one it chooses."""

    def __init__(
        self, file: OnnxFile, calibrated: Calibrated, samples: BatchSet, target: Target, scratch: Path
    ) -> None:
        self._file, self._calibrated, self._samples, self._target = file, calibrated, samples, target
        self._scratch, self._trial_file = scratch, scratch / "trial.onnx"
        self._batch_size = file.inputs[0].shape[0] or 1  # a run's few timed calls then cost the least
        self._tried: dict[tuple[str, ...], Pairs] = {}

    def layers_to_keep(self, judged_samples: int, margin: float) -> Sequence[str]:
        """Find few layers with which the same shares lost and gained, among `judged_samples`, would PASS."""
        can_pass = verdict(Pairs(judged_samples, 0, 0), margin) == "PASS"
        if not can_pass:
            warn(
                f"{counted(judged_samples, 'sample')} can hardly rule out a drop of {margin * 100:g} in "
                "top-1, even with none lost. Judge on more samples, or raise --max-drop."
            )

        @cache
        def passes(kept: tuple[str, ...]) -> bool:
            pairs = self._try(kept)
            lost, gained = (round(count * judged_samples / pairs.samples) for count in pairs[1:])
            expected = Pairs(judged_samples, lost, min(gained, judged_samples - lost))
            return verdict(expected, margin) == "PASS" if can_pass else pairs.difference >= -margin

        self._run(self._file.path, REFERENCE)
        if passes(()):
            return ()
        if (kept := fewest_passing(self._most_damaging_first(), passes)) is not None:
            return kept
        warn(
            "No choice of layers passes on the calibration samples, so the one that lost the least is taken."
        )
        return max(self._tried, key=lambda each: (self._tried[each].difference, -len(each)))

    def _most_damaging_first(self) -> tuple[str, ...]:
        """Rank the nodes of the file just tried. The least harmful layer is left out, to stay in INT8."""
        ranking = rank_layers(
            self._file, read_onnx_file(self._trial_file), spread_samples(self._samples, self._file)
        )
        nodes = [layer.node for layer in ranking.layers if layer.precision == "quantised"]
        last = [node for node in nodes if node in self._calibrated.layers][-1:]
        return tuple(node for node in nodes if node not in last)

    def _try(self, kept: tuple[str, ...]) -> Pairs:
        self._calibrated.write(self._trial_file, self._target, kept)
        self._run(self._trial_file, DEPLOYED)
        pairing = pair_runs(read_run(self._scratch / REFERENCE), read_run(self._scratch / DEPLOYED))
        row = judge(pairing, self._batch_size).row
        lost, gained = (row.top1.lost, row.top1.gained) if row.top1 else (row.changed, 0)
        in_float = f"{some_names(kept)} in float" if kept else "no more layers in float"
        samples = counted(len(pairing.order), "calibration sample")
        how = (
            f": {lost:,} lost and {gained:,} gained" if row.top1 else ". Without labels, each counts as lost"
        )
        note(f"With {in_float}, {row.changed:,} of {samples} change{how}.")
        self._tried[kept] = Pairs(len(pairing.order), lost, gained)
        return self._tried[kept]

    def _run(self, path: Path, name: str) -> None:
        quick: dict[str, Any] = {"batch_sizes": (self._batch_size,), "time_budget_s": 0, "figure": False}
        with captured_warnings():  # such as that these samples calibrated it
            _run(find_model(str(path)), self._samples, self._scratch / name, self._target, **quick)


def fewest_passing(
    ranked: tuple[str, ...], passes: Callable[[tuple[str, ...]], bool]
) -> tuple[str, ...] | None:
    """Find the shortest start of `ranked` that passes, by doubling and halving, less any it can spare."""
    failing, count = 0, 1
    while not passes(ranked[:count]):
        if count >= len(ranked):
            return None
        failing, count = count, min(2 * count, len(ranked))
    count = bisect_left(range(count), True, failing + 1, key=lambda each: passes(ranked[:each]))
    kept = ranked[:count]
    for node in reversed(kept[:-1]) if count <= _MOST_TO_PRUNE else ():
        if passes(fewer := tuple(each for each in kept if each != node)):
            kept = fewer
    return kept


def _run(model: Model, batch_set: BatchSet, folder: Path, target: Target, **changes: Any) -> Run:
    """Bench a model without TF32, on ONNX Runtime unless the `changes` to its options say otherwise."""
    options = BenchOptions(
        backend="onnxruntime",
        device="cpu" if target == "cpu" else None,
        backend_options=BackendOptions(tf32=False),
        time_budget_s=_TIME_BUDGET_S,
    )
    return run_model(model, batch_set.path, batch_set, folder, replace(options, **changes), Remarks())


def _require_places(out: Path, folder: Path, options: QuantizeOptions) -> None:
    if options.max_drop is not None and options.batches is None:
        raise UsageError("--max-drop needs samples to judge on. Give a labelled set as --batches.")
    if out.suffix.lower() != ".onnx":
        raise UsageError(f"The output is {out}. Give a file name that ends in .onnx.")
    require_outside_sets(out, "-o")
    require_replaceable(
        [out],
        lambda path: INT8_TARGET_KEY in read_onnx_file(path).metadata,
        what="a model that binfeed quantised",
        way_out="Move it, or choose another -o.",
    )
    if options.batches:
        for kind, name in ((RUN_FOLDER, REFERENCE), (RUN_FOLDER, DEPLOYED), (COMPARISON_FOLDER, COMPARISON)):
            kind.require_free(folder / name)


def _require_fit(batch_set: BatchSet, model: Model) -> None:
    if model.input and (wrong := check_fit(batch_set, model, model.input, allow_mismatch=True).mismatches):
        raise BinfeedError(
            f"{batch_set.path} does not fit {model.name} in {'; '.join(wrong)}. Preprocess with its recipe."
        )
