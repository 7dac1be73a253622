"""validate: a dataset and a model to a verdict, by verify, preprocess, two runs and compare."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from binfeed.backends.devices import DeviceUnavailableError
from binfeed.backends.session import BackendOptions
from binfeed.batches.reader import BatchSet, is_batch_set
from binfeed.batches.writer import WriteOptions
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.ownership import require_outside
from binfeed.core.progress import Remarks, note, without_repeats
from binfeed.evaluate.comparison.folder import replaceable_files
from binfeed.evaluate.comparison.result import Comparison
from binfeed.evaluate.compatibility import check_fit, require_paired_pixels
from binfeed.evaluate.run_folder import drafting_run
from binfeed.evaluate.views import is_video_set
from binfeed.images.cifar.archive import is_cifar
from binfeed.images.cifar.choice import CifarChoice
from binfeed.labels.listing import BY_FOLDERS
from binfeed.models.model import Model, find_model
from binfeed.tasks.bench import Benched, bench
from binfeed.tasks.bench_inputs import BenchOptions, open_set, require_own_labels
from binfeed.tasks.compare import compare
from binfeed.tasks.validate_data import preprocess, require_config_choices, verify
from binfeed.tasks.validate_models import deployed_backend, find_reference, is_model_file, require_usable_file
from binfeed.tasks.verify.out_path import DEFAULT as BROKEN_FILES
from binfeed.tasks.verify.report import Report
from binfeed.tasks.verify.targets import Selection

BATCHES, REFERENCE, DEPLOYED, COMPARISON = "batches", "reference", "deployed", "comparison"

_REFERENCE_BUDGET_S = 1.0


@dataclass(frozen=True, kw_only=True)
class ValidateOptions:
    """`bench` is for the deployed model, but its checkpoint and config options are the reference's too."""

    bench: BenchOptions
    reference: str | None
    cifar: CifarChoice
    on_error: Literal["stop", "skip"]
    max_drop: float


@dataclass(frozen=True)
class Validated:
    deployed: Benched
    comparison: Comparison


def validate(source: Path, out: Path, options: ValidateOptions, show: Callable[[Report], None]) -> Validated:
    """`show` gets verify's findings as soon as there are any."""
    remarks = Remarks()
    batch_set = _given_set(source, options)
    if holder := next(filter(is_batch_set, (out.resolve(), *out.resolve().parents)), None):
        raise BinfeedError(f"{out} lies in the batch set {holder}. Give -o a folder outside it.")
    for name in (BATCHES, REFERENCE, DEPLOYED, COMPARISON):
        require_outside(source, out / name, "-o")
    on_set = replace(options.bench, labelling=BY_FOLDERS, subset=None)
    assert on_set.model is not None
    deployed = replace(on_set, out=out / DEPLOYED)
    if is_model_file(on_set.model):
        deployed = replace(deployed, checkpoint=None, cfg_options=())
    model = find_model(on_set.model, checkpoint=deployed.checkpoint, cfg_options=deployed.cfg_options)
    deployed = replace(deployed, backend=deployed_backend(model, deployed, remarks))
    reference = find_reference(model, options.reference, on_set, remarks)
    if batch_set.dtype == "uint8" if batch_set else model.takes_pixels:
        reference = reference.for_input("uint8")
    _require_fit(source, batch_set, model, reference, deployed, options)
    for name in (REFERENCE, DEPLOYED):
        with drafting_run(out / name):
            pass
    replaceable_files(out / COMPARISON)

    with without_repeats():  # verifying and preprocessing both list the dataset
        batch_set = _verified_set(source, batch_set, out, reference, options, show)
    # The port goes first: it is the one that may fail, and the reference is the slower.
    note(f"Running {model.name} with {deployed.backend}.")
    benched = bench(batch_set.path, deployed, remarks)
    note(f"Running the reference, {reference.name}, with PyTorch in float32.")
    size = batch_set.batch_size if is_video_set(batch_set) else benched.run.results[0].batch_size
    _bench_reference(
        batch_set, replace(on_set, model=reference.name, batch_sizes=(size,), out=out / REFERENCE)
    )
    comparison = compare(out / REFERENCE, out / DEPLOYED, max_drop=options.max_drop, out=out / COMPARISON)
    return Validated(benched, comparison)


def _given_set(source: Path, options: ValidateOptions) -> BatchSet | None:
    batch_set = None if source.is_file() and is_cifar(source) else open_set(source)
    require_own_labels(batch_set, options.bench.labelling, options.bench.subset)
    if batch_set and (flags := options.cifar.flags() or ["--on-error skip"] * (options.on_error == "skip")):
        raise UsageError(f"{source} is a batch set, so {flags[0]} would have no effect. Leave it out.")
    return batch_set


def _require_fit(
    source: Path,
    batch_set: BatchSet | None,
    model: Model,
    reference: Model,
    deployed: BenchOptions,
    options: ValidateOptions,
) -> None:
    if batch_set:
        check_fit(batch_set, reference, reference.input, allow_mismatch=deployed.allow_mismatch)
    elif reference.config:
        require_config_choices(reference, options.bench, options.cifar)
    if model.file and (made := batch_set or reference.recipe):
        require_paired_pixels(source, made, model)
        require_usable_file(model, deployed, source, made)
    if reference.checkpoint:
        from binfeed.models.torch_module import build_module

        build_module(reference)  # fails where the weights are another model's


def _verified_set(
    source: Path,
    given: BatchSet | None,
    out: Path,
    reference: Model,
    options: ValidateOptions,
    show: Callable[[Report], None],
) -> BatchSet:
    if given:
        verify(source, Selection(), out / BROKEN_FILES, show, skip=None)
        return given
    asked, listing, skip = options.bench, out / BROKEN_FILES, options.on_error == "skip"
    broken: set[str] = set()  # mmpretrain's pipeline finds these itself, as it preprocesses
    if reference.config_recipe is None:
        broken = verify(
            source, Selection(labelling=asked.labelling, cifar=options.cifar), listing, show, skip=skip
        )
    elif reference.config_recipe.is_video:
        videos = Selection(
            phase="test", cfg_options=asked.cfg_options, ann_file=asked.labelling.labels, data_root=source
        )
        broken = verify(reference.name, videos, listing, show, skip=skip)
    writing = WriteOptions(
        existing="refresh", on_error=options.on_error, exclude=broken, subset=options.bench.subset
    )
    return preprocess(source, out / BATCHES, reference, options.bench, options.cifar, writing)


def _bench_reference(batch_set: BatchSet, options: BenchOptions) -> None:
    options = replace(
        options,
        backend="torch",
        backend_options=BackendOptions(tf32=False),
        time_budget_s=min(options.time_budget_s, _REFERENCE_BUDGET_S),
    )
    try:
        bench(batch_set.path, options)
    except DeviceUnavailableError as error:  # TensorRT may have a GPU that this build of PyTorch cannot use
        note(f"The reference runs on the CPU. {error}")
        bench(batch_set.path, replace(options, device="cpu"))
