"""What the commands that check a dataset or this machine, or write a batch set, print."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from binfeed.commands.verify_summary import ignored_line
from binfeed.core.boxes import Objects
from binfeed.core.text import byte_size, counted, printable, reason_table, shell_word, tensor_type
from binfeed.reports.terminal import aligned

if TYPE_CHECKING:
    from binfeed.batches.reader import BatchSet
    from binfeed.batches.share import ShareWritten
    from binfeed.commands.doctor import Diagnosis
    from binfeed.commands.preprocess import Preprocessed
    from binfeed.data.sources.options import SourceOptions

_SKIPPED_SHOWN = 10
_FOR_CUDA_12 = (
    "The newest GPU packages need driver 580, for CUDA 13. `make setup` installs CUDA 12's, and so does:\n"
    "  pip uninstall onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]<1.27' "
    "'torch<2.11' 'torchvision<0.26' 'cuda-bindings<13' 'tensorrt-cu12<12'"
)


def set_summary(
    result: "Preprocessed", *, label_file: Path | None = None, made_with: "SourceOptions | None" = None
) -> str:
    """What a set holds, what was left out of it, and the command to run next."""
    written, noun = result.written, result.noun
    batch_set, settings, files = written.batch_set, written.contents.settings, written.contents.files
    dropped = sum(sample.kind == "dropped" for sample in written.contents.skipped)
    skipped = [
        (sample.source, sample.reason) for sample in written.contents.skipped if sample.kind != "dropped"
    ]
    facts = [
        byte_size(sum(map(settings.file_bytes, files))),
        f"{settings.stored_rows(files[-1]) - files[-1].rows:,} padded",
        f"{len(skipped):,} skipped",
    ]
    if settings.stored_rows(files[-1]) < settings.batch_size:
        facts.append(f"the last file has {counted(files[-1].rows, 'row')}")
    tensor = tensor_type(settings.dtype, (settings.batch_size, *settings.sample_shape))
    lines = [
        f"{counted(batch_set.sample_count, noun)} -> {len(files):,} x {tensor} "
        f"in {printable(batch_set.path)} ({', '.join(facts)})"
    ]
    if result.is_placed and isinstance(batch_set.targets[0], Objects):
        counts = [len(target.boxes) for target in batch_set.targets if isinstance(target, Objects)]
        background = f", and {counted(counts.count(0), noun)} without any" if 0 in counts else ""
        lines.append(f"It has {counted(sum(counts), 'box', 'boxes')}{background}.")
    if settings.subset:
        lines.append(f"This is a {settings.subset}.")
    if not (written.files_written or written.finished_now):
        lines.append("The set was already up to date.")
    if dropped:
        lines.append(f"Left out: {counted(dropped, noun)} of a short last batch, by --tail drop.")
    if skipped:
        lines += ["Skipped:", reason_table(skipped, _SKIPPED_SHOWN)]
    lines += map(printable, settings.caveats)
    if result.ignored:
        lines.append(ignored_line(result.ignored))
    if result.method:
        lines.append(result.method)
    if label_file:
        lines.append(f"Labels: {printable(label_file)}")
    is_ck = not files[0].name.endswith((".bin", ".npy"))
    command = "bench-ck --data" if is_ck else "bench"
    words = ["MODEL.onnx"] if result.is_placed else _model_words(batch_set, made_with, is_ck=is_ck)
    model = " ".join(map(shell_word, words))
    return "\n".join([*lines, f"Next: binfeed {command} {shell_word(batch_set.path)} --model {model}"])


def _model_words(batch_set: "BatchSet", made_with: "SourceOptions | None", *, is_ck: bool) -> list[str]:
    """The model to suggest for a set: its config, else its recipe's if that takes its tensors and classes."""
    if made_with and made_with.config:
        changes = ["--cfg-options", *made_with.cfg_options] if made_with.cfg_options else []
        weights = ["--untrained"] if batch_set.demo else ["--checkpoint", "WEIGHTS.pth"]
        return [made_with.config, *changes, *weights]
    model = None if batch_set.recipe.get("name") == "custom" else batch_set.recipe.get("model")
    is_planar = batch_set.layout == "nchw" or is_ck  # bench-ck turns its files
    fits = is_planar and batch_set.dtype in ("float32", "uint8")
    return [model if model and fits and not _has_own_classes(batch_set.class_names) else "MODEL.onnx"]


def _has_own_classes(class_names: Sequence[str]) -> bool:
    """Whether the names show that the classes are not ImageNet's. Bare numbers show nothing."""
    from binfeed.batches.class_names import imagenet_wnids

    wnids, names = set(imagenet_wnids()), {name.lower() for name in class_names}
    if len(class_names) - len(wnids) in (0, 1) or names & wnids:  # 1 is a background class
        return False
    return any(name and not name.isdigit() for name in names)


def share_summary(share: "ShareWritten") -> str:
    """What a shard wrote, and what the set still waits for. The last shard prints `set_summary` instead."""
    own = len(share.shard.share(share.file_count))
    kept = f" ({own - share.files_written:,} there already)" if share.files_written < own else ""
    rest = "another shard is still at work, and finishes it"
    if numbers := share.waiting_for:
        shards = f"shard{'s' if len(numbers) > 1 else ''} {_ranges(numbers)}"
        rest = f"{counted(share.files_left, 'file')} to come from {shards}. The last to end finishes it"
    return (
        f"Shard {share.shard} is done: {own:,} of {counted(share.file_count, 'file')} "
        f"in {printable(share.folder)}{kept}.\nThe set is unfinished: {rest}."
    )


def _ranges(numbers: Sequence[int]) -> str:
    """Write numbers as `0-3,7`, as `sbatch --array` takes it."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def doctor_summary(diagnosis: "Diagnosis") -> str:
    """The driver, a table of the backends, and then what would mend each that does not run."""
    driver, checks = diagnosis.driver, diagnosis.checks
    cuda = driver.cuda and "for CUDA up to {}.{}".format(*driver.cuda)
    lines = [f"NVIDIA driver: {', '.join(filter(None, [driver.version, cuda])) or 'none'}"]
    lines += [f"  cuda:{index}  {gpu}" for index, gpu in enumerate(driver.gpus)]
    lines += [f"  {driver.fault}", ""] if driver.fault else [""]
    table = [("backend", "version", "device", "tiny model")]
    for each in checks:
        result = f"ok, in {each.detail}" if each.status == "ok" else each.status
        table.append((each.backend, each.version or "-", each.device, result))
    lines += aligned(table, text_columns=4)

    faults = [each for each in checks if each.status != "ok"]
    mends = list(dict.fromkeys(f"{each.backend}: {each.detail}" for each in faults))
    if driver.cuda and driver.cuda < (12, 0):
        mends.append("The GPU packages need driver 525 or newer, for CUDA 12. Update the driver.")
    elif driver.cuda and driver.cuda < (13, 0) and any(each.on_gpu for each in faults):
        mends.append(_FOR_CUDA_12)
    elif any(driver.gpus or not each.on_gpu for each in faults):
        mends.append("With Make, `make setup` installs all that this machine can use.")
    return "\n".join([*lines, *([""] if mends else []), *mends])
