"""validate: a dataset and a model to a verdict, by verify, preprocess, two runs and compare."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from binfeed.batches.reader import BatchSet, is_batch_set, require_outside_sets
from binfeed.commands.bench import BenchOptions
from binfeed.commands.compare_layers import compare_layers_command
from binfeed.commands.inputs import AnyModel, given_model
from binfeed.commands.keywords import AnyPath, ValidateKeywords
from binfeed.commands.results import ComparisonResult, comparison_result, path_of
from binfeed.commands.sides import (
    BATCHES,
    COMPARISON,
    DEPLOYED,
    PAGE,
    REFERENCE,
    Sides,
    ValidateOptions,
    checked_set,
    open_sides,
)
from binfeed.commands.verifier import Verifier
from binfeed.core.doubts import accept_flags, accepting
from binfeed.core.flags import flag_words, given_flags
from binfeed.core.locks import holding
from binfeed.core.options import read_options
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks, note
from binfeed.core.publishing import drafting
from binfeed.core.text import shell_command
from binfeed.reports.comparison import comparison_summary
from binfeed.reports.page import withdraw_page
from binfeed.reports.run import results_summary
from binfeed.runtime.backends.choose import AUTO, backends_to_try, first_usable
from binfeed.runtime.backends.emulated_fp16 import Float16OverflowError
from binfeed.runtime.backends.session import Backend
from binfeed.runtime.models.model import Model
from binfeed.runtime.models.reference import Side, find_port
from binfeed.verdict.comparison.result import COMPARISON_FOLDER, Comparison
from binfeed.verdict.run import Run
from binfeed.verdict.run_folder import RUN_FOLDER

_COMMAND = "validate"


def validate(
    source: AnyPath | BatchSet,
    model: AnyModel,
    *,
    reference: AnyModel | None = None,
    **options: Unpack[ValidateKeywords],
) -> ComparisonResult:
    """Judge a port against its reference: verify, preprocess, run both and compare. A FAIL is returned.

    Args:
        source: A batch set, or a dataset to make one from.
        model: The port, in any form that `bench` takes. A PyTorch model alone is exported, and is its own
            reference.
        reference: The model that it was made from, unless its file names that.
    """
    values = read_options(ValidateKeywords, options)
    target, out, port = path_of(source), values["out"], given_model(model, values)
    original = None if reference is None else given_model(reference, {})
    settings = ValidateOptions.of(values, reference=original, made_by=_COMMAND)
    verifier = Verifier(out)
    require_outside_sets(out, "-o")
    with accepting(values["accept"]), holding(out):
        COMPARISON_FOLDER.of(_COMMAND).withdraw(out / COMPARISON)  # so that a failure leaves no earlier PASS
        withdraw_page(out / PAGE, _COMMAND)
        comparison, next_step = _validate(target, port, settings, verifier)
    before, after = [verifier.summary] if verifier.summary else [], [f"One page: {out / PAGE}"]
    if comparison.verdict == "FAIL" and next_step:
        after.append(next_step)
    summary = comparison_summary(comparison, results=results_summary(comparison.run.record))
    printed, remarks = "\n".join([*before, summary, *after]), "\n".join([*before, *after])
    return comparison_result(comparison, printed, remarks, warnings=before if verifier.skipped else [])


def _validate(
    target: Path, model: str | Model, options: ValidateOptions, verifier: Verifier
) -> tuple[Comparison, str | None]:
    """Give the comparison, and a sentence with the command to try after a FAIL, where any could help."""
    out, remarks = options.out, Remarks()
    for name in (*([] if is_batch_set(target) else [BATCHES]), REFERENCE, DEPLOYED, COMPARISON):
        require_outside(target, out / name, "-o")
    port = find_port(model, options.reference, options.model_options)
    if not options.command:
        options = replace(options, backend=_port_backend(port.model, options, remarks).name)
    port, reference, data = open_sides(target, port, options, remarks)
    sides = Sides(target, port, reference, options, remarks)
    sides.check(data)
    for name in (REFERENCE, DEPLOYED):
        with drafting(RUN_FOLDER.of(_COMMAND), out / name):
            pass

    batch_set, options = checked_set(data, options, verifier), sides.options
    layers = compare_layers_command(
        reference.model,
        port.model,
        batch_set,
        precision=options.backend_options.precision,
        options=reference.options,
        keep_float=options.backend_options.keep_float,
        allow_mismatch=options.allow_mismatch,
    )
    note(f"Running {port.model.name} with {'the command' if options.command else options.backend}.")
    try:
        comparison = sides.judge(batch_set, verifier)
    except Float16OverflowError as error:
        if layers:
            error.args = (f"{error}\nTo see every layer: {layers}",)
        raise
    run = comparison.run.record
    if options.backend_options.calibration and batch_set.is_stored and not run.calibrated_samples:
        return comparison, f"To mend it: {_quantize_command(port, options, run)}"
    if options.command:
        return comparison, None  # compare-layers cannot see into a device
    if options.backend_options.inputs or any(row.cautions for row in comparison.rows if run.decoding):
        return comparison, None  # compare-layers feeds one input, and a cause that is named needs no search
    return comparison, layers and f"To find the layers behind it: {layers}"


def _port_backend(model: Model, options: BenchOptions, remarks: Remarks) -> Backend:
    """Choose as bench would, but an original's own backend only by name or by need. Nothing is built."""
    own = model.reference.backend if model.is_original and model.reference else None
    candidates = backends_to_try(model, options.backend, options.device, options.backend_options)
    if options.backend == AUTO:
        candidates = [each for each in candidates if each[0].name != own] or candidates
    backend, passed_over = first_usable(candidates, options.backend_options)
    if backend.name == own:
        remarks.note(f"The reference runs in {backend.title} too, so the verdict says nothing of an export.")
    elif options.backend == AUTO:
        note(" ".join([f"The deployed backend is {backend.name}.", "\n".join(passed_over)]).rstrip())
    return backend


def _quantize_command(port: Side, options: ValidateOptions, run: Run) -> str:
    """Write the command that keeps the fewest layers in float with which an INT8 port should pass."""
    flags = given_flags(options.backend_options)
    words: list[str | Path] = ["binfeed", "quantize", port.model.name, *port.options.flags()]
    words += [*flags["calibration"], *flags.get("keep_float", []), *flags.get("output_name", [])]
    words += ["--target", "tensorrt" if run.device.startswith("cuda") else "cpu"]
    words += ["--batches", Path(run.batch_set.path), *flag_words(options.gates)]
    words += flag_words(options.decoding)
    words += ["--allow-mismatch"] if options.allow_mismatch else []
    return shell_command([*words, *accept_flags(), "-o", options.out / "int8.onnx"])
