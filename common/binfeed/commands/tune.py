"""tune: the fastest way to run a model that still passes."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

from binfeed.batches.reader import BatchSet, is_batch_set, open_batches, require_outside_sets
from binfeed.commands.bench import require_not_replaced
from binfeed.commands.candidates import CANDIDATES, MODELS, Search
from binfeed.commands.inputs import AnyModel, given_model
from binfeed.commands.keywords import AnyPath, TuneKeywords
from binfeed.commands.results import path_of
from binfeed.commands.sides import BATCHES, PAGE, REFERENCE, ValidateOptions, checked_set, open_sides
from binfeed.commands.verifier import Verifier
from binfeed.core.doubts import accepting
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.locks import holding
from binfeed.core.options import read_options
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks, note
from binfeed.core.sections import Text
from binfeed.reports.page import withdraw_page, write_sections
from binfeed.reports.terminal import terminal_text
from binfeed.reports.tuning import tuning_sections
from binfeed.runtime.backends import PRECISIONS
from binfeed.runtime.backends.choose import AUTO
from binfeed.runtime.models.calibration_samples import fingerprints, shared_samples
from binfeed.runtime.models.model import Model
from binfeed.runtime.models.reference import Side, find_port
from binfeed.runtime.ways import Way, is_float32, require_taken, ways_to_run
from binfeed.verdict.tuning import Candidate, Tuning, withdraw_tuning

_COMMAND = "tune"


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    """A search. It is true only if there is a winner, and `str` gives what the command prints.

    Attributes:
        candidates: The fastest first. docs/formats.md lists their fields.
        exit_code: The command's: 0 with a winner, else 3 if more samples might give one, else 1.
    """

    winner: Candidate | None
    candidates: tuple[Candidate, ...] = field(repr=False)
    exit_code: int
    folder: Path
    warnings: tuple[str, ...] = field(default=(), repr=False)
    _summary: str = field(repr=False)
    _tuning: Tuning = field(repr=False)

    def __bool__(self) -> bool:
        return self.winner is not None

    def to_json(self) -> dict[str, Any]:
        """Give what --json prints."""
        return self._tuning.to_json()

    def __str__(self) -> str:
        return self._summary


def tune(
    source: AnyPath | BatchSet,
    model: AnyModel,
    *,
    reference: AnyModel | None = None,
    **options: Unpack[TuneKeywords],
) -> TuneResult:
    """Time each backend, precision and batch size, and judge them from the fastest down until one passes.

    Args:
        source: A batch set, or a dataset to make one from.
        model: A PyTorch model or a float32 ONNX file, which is its own reference, or else any port.
        reference: Another model to judge against.
    """
    values = read_options(TuneKeywords, options)
    target, out, named = path_of(source), values["out"], given_model(model, values)
    original = None if reference is None else given_model(reference, {})
    undecided = {"backend": AUTO, "precision": None, "calibration": None}
    settings = ValidateOptions.of(values | undecided, reference=original, made_by=_COMMAND)
    require_outside_sets(out, "-o")
    for name in (*([] if is_batch_set(target) else [BATCHES]), REFERENCE, CANDIDATES, MODELS):
        require_outside(target, out / name, "-o")
    with accepting(values["accept"]), holding(out):
        withdraw_page(out / PAGE, _COMMAND)  # so that a failure leaves no earlier winner
        interrupted, verifier = withdraw_tuning(out), Verifier(out)
        port, settings = _find_port(named, settings)
        ways = _ways(port.model, values)
        require_taken(settings.backend_options, ways)
        calibration = values["calibration"] and open_batches(values["calibration"])
        require_not_replaced(values["calibration"], out / BATCHES)
        port, baseline, data = open_sides(target, port, settings, Remarks())
        batch_set = checked_set(data, settings, verifier)
        if calibration and (shared := shared_samples(fingerprints(calibration), batch_set)):
            raise BinfeedError(
                f"{calibration.path} has {len(shared):,} of the samples that are to be judged, so no INT8 "
                "candidate could pass. Give --calibration others."
            )
        search = Search(port, baseline, batch_set, calibration, settings, verifier, interrupted)
        tuning, remarks, limit = search.run(ways)
        sections = tuning_sections(tuning, f"{port.model.short_name} on {target}", remarks, limit)
        write_sections(out / PAGE, sections, _COMMAND)
    return TuneResult(
        winner=tuning.winner,
        candidates=tuple(tuning.candidates),
        exit_code=tuning.exit_code,
        folder=out.absolute(),
        _summary=terminal_text([*sections, Text("", [f"One page: {out / PAGE}"], "caveats")]),
        _tuning=tuning,
    )


def _find_port(named: str | Model, options: ValidateOptions) -> tuple[Side, ValidateOptions]:
    """Find the model. A float32 ONNX file is its own reference, unless another is named."""
    port = find_port(named, options.reference, options.model_options)
    if options.reference is None and not port.model.is_original and is_float32(port.model):
        note(f"The reference is {port.model.name} itself. --reference names another.")
        return port, replace(options, reference=named)
    return port, options


def _ways(model: Model, values: dict[str, Any]) -> list[Way]:
    precisions = set(values["precision"] or PRECISIONS)
    if values["calibration"] is None:
        if values["precision"] and "int8" in precisions:
            raise UsageError("--precision int8 needs --calibration, a batch set of typical samples.")
        precisions.discard("int8")
    found = ways_to_run(model, values["device"], values["backend"] or ())
    if not (ways := [way for way in found if way.precision in precisions]):
        raise UsageError(
            f"No backend here runs {model.name} in {' or '.join(sorted(precisions))}. Leave --precision or "
            "--device out, and see binfeed doctor."
        )
    return ways
