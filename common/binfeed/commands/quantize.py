"""quantize: a float model and a calibration set to an INT8 file, mended until it should pass."""

import json
import os
import shutil
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from binfeed.batches.reader import BatchSet, open_batches, require_outside_sets
from binfeed.commands.bench import BenchOptions, bench_job
from binfeed.commands.compare import compare_runs
from binfeed.commands.evaluate import evaluate
from binfeed.core.decoding import NO_DECODING, Decoding
from binfeed.core.doubts import Caveat, accepting, doubt
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.files import replacing, writing
from binfeed.core.locks import holding, locked
from binfeed.core.ownership import ForeignFileError, require_replaceable
from binfeed.core.progress import Remarks, note, silence
from binfeed.core.text import counted, some_names
from binfeed.runtime.backends.choose import AUTO
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.collapse import CannotRunError, Damage, worst_damage
from binfeed.runtime.compatibility import check_fit
from binfeed.runtime.layers import rank_layers, spread_samples
from binfeed.runtime.models.calibration_samples import CALIBRATION_KEY, MISMATCH, fingerprints, shared_samples
from binfeed.runtime.models.int8 import Calibrated, Target
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import Model, ModelOptions
from binfeed.runtime.models.onnx import CAVEATS_KEY, INT8_TARGET_KEY, RECIPE_KEY, read_onnx_file
from binfeed.runtime.session_runner import SessionRunner
from binfeed.verdict.comparison.align import pair_runs
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.comparison.judge import judge
from binfeed.verdict.comparison.result import COMPARISON_FOLDER, Comparison
from binfeed.verdict.run import Run
from binfeed.verdict.run_folder import RUN_FOLDER, read_run
from binfeed.verdict.tasks.choose import task_named
from binfeed.verdict.tasks.figures import PairedDifference
from binfeed.verdict.tasks.task import CALIBRATION_OVERLAP, Task

REFERENCE, DEPLOYED, COMPARISON = "reference", "deployed", "comparison"

_COMMAND = "quantize"
_RUN_FOLDER, _COMPARISON_FOLDER = RUN_FOLDER.of(_COMMAND), COMPARISON_FOLDER.of(_COMMAND)
_TIME_BUDGET_S = 1.0
_MOST_TO_PRUNE = 8  # each costs a pass over the calibration samples


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    """quantize's options. Each field is the flag of its name."""

    calibration: Path
    model_options: ModelOptions
    target: Target
    keep_float: Sequence[str]
    batches: Path | None
    max_drop: float | None
    output_name: str | None
    allow_mismatch: bool
    decoding: Decoding = NO_DECODING


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """The file that was written. `in_float` are the nodes that were named, and then those found."""

    int8_layers: int
    layers: int
    in_float: list[str]
    samples: int
    damage: Damage
    comparison: Comparison | None


def quantize(name: str, out: Path, options: QuantizeOptions) -> Quantized:
    """Write a model in INT8, once that has been run and has not collapsed.

    Args:
        name: An ONNX file, or a model that can be exported to one.
        out: The .onnx file to write.
        options: With `batches`, layers stay in float until it should pass, and a verdict goes beside `out`.
    """
    for flag, value in (("--max-drop", options.max_drop), ("--output-name", options.output_name)):
        if value is not None and options.batches is None:
            raise UsageError(f"{flag} needs samples to judge on. Give a labelled set as --batches.")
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
        _require_able_to_judge(judging, model, calibration)
    file = model.onnx_file()
    if os.path.realpath(out) in map(os.path.realpath, file.files):
        raise BinfeedError(f"{out} is a file of the model itself. Choose another -o.")

    with _holding(out, folder, judged=judging is not None) as scratch:
        draft = _Draft(model, calibration, options, scratch / out.name)
        found: tuple[str, ...] = ()
        draft.damage(found)  # refuses a file that cannot run, before any long run
        max_drop = options.max_drop
        if judging:
            _COMPARISON_FOLDER.withdraw(folder / COMPARISON)  # so that a failure leaves no earlier PASS
            note(f"Running the float model on {judging.path}.")
            reference = _run(model, judging, folder / REFERENCE, options, model_options=options.model_options)
            if not reference.results[0].figures:
                way_out = " ".join(reference.doubts) or "Leave --batches out."
                raise BinfeedError(
                    f"--max-drop needs an accuracy, and {reference.no_accuracy_reason}. {way_out}"
                )
            task = task_named(reference.task)
            max_drop = task.max_drop if max_drop is None else max_drop
            found = _Search(draft, calibration, options, task).layers_to_keep(judging.sample_count, max_drop)
        damage = draft.damage(found)
        if damage.collapsed and not model.untrained:  # an untrained model has no answers to lose
            caveats.append(_doubt_collapse(damage, searched=judging is not None))
        draft.write(found, caveats)
        if judging:
            note(f"Running the INT8 model on {judging.path}.")
            deployed = replace(find_model(str(draft.path)), name=str(out))
            _run(deployed, judging, folder / DEPLOYED, options, backend=AUTO)

        _require_places(out, folder, options)  # which may have been taken meanwhile
        with suppress(ForeignFileError):
            if (folder / COMPARISON).is_dir():
                _COMPARISON_FOLDER.withdraw(folder / COMPARISON)  # it was on the file that is now replaced
        with replacing(out) as published:
            shutil.move(draft.path, published)
        comparison = None
        if judging:
            runs, gates = (folder / REFERENCE, folder / DEPLOYED), Gates(max_drop=max_drop)
            comparison = compare_runs(*runs, gates, out=folder / COMPARISON, made_by=_COMMAND)
    in_float = list(dict.fromkeys([*options.keep_float, *found]))
    return Quantized(
        int8_layers=len(set(draft.layers) - set(in_float)),
        layers=len(draft.layers),
        in_float=in_float,
        samples=calibration.sample_count,
        damage=damage,
        comparison=comparison,
    )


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


def _doubt_collapse(damage: Damage, *, searched: bool) -> Caveat:
    finding = f"The INT8 model has collapsed: on {counted(damage.samples, 'calibration sample')}, {damage}."
    way_out = (
        "The search did not mend it. Calibrate on more varied samples, run the model in float"
        if searched
        else "It was not written, and binfeed compare-layers can look into it only once it is. Calibrate on "
        "more varied samples if these are alike, give --batches a labelled set so that quantize finds the "
        "layers to keep in float"
    )
    return doubt("collapse", finding, way_out)


class _Draft:
    """The INT8 file at the hidden `path`, which can be written and run with any choice of layers in float."""

    def __init__(self, model: Model, calibration: BatchSet, options: QuantizeOptions, path: Path) -> None:
        self.path, self.float_file = path, model.onnx_file()
        self._name, self._calibration, self._target = model.name, calibration, options.target
        self._calibrated = Calibrated(self.float_file, calibration, options.keep_float)
        self.layers = self._calibrated.layers
        self._metadata = {CALIBRATION_KEY: json.dumps(str(options.calibration))}
        if model.recipe and options.model_options.recipe_flags():
            self._metadata[RECIPE_KEY] = json.dumps(model.recipe.to_json())
        self._damages: dict[tuple[str, ...], Damage] = {}

    def write(self, kept: tuple[str, ...], caveats: Sequence[Caveat] = ()) -> None:
        accepted = {CAVEATS_KEY: json.dumps(list(map(asdict, caveats)))} if caveats else {}
        self._calibrated.write(self.path, self._target, kept, self._metadata | accepted)

    def damage(self, kept: tuple[str, ...]) -> Damage:
        """Run the file with `kept` in float on some calibration samples, and refuse one that cannot run."""
        if kept not in self._damages:
            self.write(kept)
            samples = spread_samples(self._calibration, self.float_file)
            try:
                self._damages[kept] = worst_damage(self.float_file, read_onnx_file(self.path), samples)
            except CannotRunError as error:
                way_out = "Name the layers at that node with --keep-float, or export the model again"
                if self.float_file.uses_float16:
                    way_out = "The model is in float16. Quantise its float32 form"
                raise BinfeedError(
                    f"{self._name} in INT8 for {self._target} does not run on ONNX Runtime, so it was not "
                    f"written: {error}. {way_out}."
                ) from error
        return self._damages[kept]


class _Search:
    """Tries INT8 files on the calibration samples, and never on those that will judge the one it chooses."""

    def __init__(self, draft: _Draft, samples: BatchSet, options: QuantizeOptions, task: Task[Any]) -> None:
        self._draft, self._samples, self._options, self._task = draft, samples, options, task
        self._file, self._scratch = draft.float_file, draft.path.parent
        self._batch_size = self._file.inputs[0].shape[0] or 1  # a run's few timed calls then cost the least
        self._tried: dict[tuple[str, ...], float] = {}  # each one's difference

    def layers_to_keep(self, judged_samples: int, max_drop: float) -> tuple[str, ...]:
        """Find few layers with which the same difference, among `judged_samples`, would PASS."""
        self._run(self._file.path, REFERENCE)
        unchanged, _ = self._difference(REFERENCE)
        margin = max_drop / unchanged.kind.scale
        can_pass = unchanged.expected_at(judged_samples).verdict_at(margin) == "PASS"
        if not can_pass:
            note(
                f"{counted(judged_samples, 'sample')} can hardly rule out a drop of {max_drop:g} in "
                f"{unchanged.kind.title}, even with none lost. Judge on more samples, or raise --max-drop."
            )

        @cache
        def passes(kept: tuple[str, ...]) -> bool:
            tried = self._try(kept)
            would_pass = tried.expected_at(judged_samples).verdict_at(margin) == "PASS"
            holds = would_pass if can_pass else tried.difference >= -margin
            return holds and not self._draft.damage(kept).collapsed

        if passes(()):
            return ()
        if (kept := fewest_passing(self._most_damaging_first(), passes)) is not None:
            return kept
        note(
            "No choice of layers passes on the calibration samples, so the one that lost the least is taken."
        )
        return max(self._tried, key=lambda each: (self._tried[each], -len(each)))

    def _most_damaging_first(self) -> tuple[str, ...]:
        """Rank the nodes of the file just tried. The least harmful layer is left out, to stay in INT8."""
        ranking = rank_layers(
            self._file, read_onnx_file(self._draft.path), spread_samples(self._samples, self._file)
        )
        nodes = [layer.node for layer in ranking.layers if layer.precision == "quantised"]
        last = [node for node in nodes if node in self._draft.layers][-1:]
        return tuple(node for node in nodes if node not in last)

    def _try(self, kept: tuple[str, ...]) -> PairedDifference:
        self._draft.write(kept)
        self._run(self._draft.path, DEPLOYED)
        tried, finding = self._difference(DEPLOYED)
        note(f"With {some_names(kept) if kept else 'no more layers'} in float, {finding}.")
        self._tried[kept] = tried.difference
        return tried

    def _difference(self, name: str) -> tuple[PairedDifference, str]:
        """Hold a trial's figure against the float model's, and say in words what has changed."""
        runs = read_run(self._scratch / REFERENCE), read_run(self._scratch / name)
        pairing = pair_runs(*runs, self._task.name)  # which unlabelled samples would not tell
        row, findings, _ = judge(pairing, self._batch_size)
        changes = f"{row.changed:,} of {counted(len(pairing.order), 'calibration sample')} change"
        if figure := row.figure:
            counts = " and ".join(f"{count:,} {what}" for what, count in figure.counts.items())
            is_now = f"{figure.kind.title} is {figure.kind.text(figure.run)}"
            return figure, f"{changes}: {counts}" if counts else is_now
        cause = pairing.no_figure_reason or "they are too few"
        if findings.against_reference is None:
            raise BinfeedError(
                f"{self._samples.path} cannot guide the search, because {cause}. Calibrate on more samples, "
                "with labels, or leave --batches out."
            )
        return findings.against_reference, f"{changes}. Each counts as lost, since {cause}"

    def _run(self, path: Path, name: str) -> None:
        quick: dict[str, Any] = {"batch_sizes": (self._batch_size,), "time_budget_s": 0}
        quick["allow_mismatch"] = True  # the set fits the model, whose recipe flags may have changed
        with silence(), accepting([CALIBRATION_OVERLAP]):  # a trial only guides the search, and is deleted
            _run(find_model(str(path)), self._samples, self._scratch / name, self._options, **quick)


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


def _run(model: Model, batch_set: BatchSet, folder: Path, options: QuantizeOptions, **changes: Any) -> Run:
    """Bench a model without TF32, on ONNX Runtime unless the `changes` to its options say otherwise."""
    bench = BenchOptions(
        backend="onnxruntime",
        device="cpu" if options.target == "cpu" else None,
        backend_options=BackendOptions(tf32=False, output_name=options.output_name),
        time_budget_s=_TIME_BUDGET_S,
        allow_mismatch=options.allow_mismatch,
        decoding=options.decoding,
    )
    bench = replace(bench, **changes).for_model(model)
    job = bench_job(
        SessionRunner(model, batch_set.path, bench, Remarks()), batch_set.path, bench, folder, _COMMAND
    )
    [run] = evaluate(batch_set, None, [job])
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


def _require_able_to_judge(judging: BatchSet, model: Model, calibration: BatchSet) -> None:
    if None in judging.targets or model.untrained:
        cause = f"{model.name} is untrained" if model.untrained else f"{judging.path} has no labels"
        raise BinfeedError(
            f"--max-drop needs an accuracy, and {cause}. Leave --batches out, bench both models, and compare "
            "the runs with --min-agreement."
        )
    if shared := shared_samples(fingerprints(calibration), judging):
        raise BinfeedError(
            f"{calibration.path} shares {counted(len(shared), 'sample')} with {judging.path} "
            f"({some_names(shared)}), so the file would be judged on samples that it was fitted to. "
            "Give --calibration other samples, or leave --batches and --max-drop out."
        )
