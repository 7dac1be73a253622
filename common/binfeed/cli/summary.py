"""What the commands that write a batch set print."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from binfeed.core.text import byte_size, counted, printable, reason_table, shell_word, tensor_type

if TYPE_CHECKING:
    from binfeed.batches.reader import BatchSet
    from binfeed.batches.share import ShareWritten
    from binfeed.tasks.preprocess_images import Preprocessed
    from binfeed.tasks.preprocess_video import PreprocessedVideo

_SKIPPED_SHOWN = 10


def set_summary(result: "Preprocessed") -> str:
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
    if dropped:
        facts.append(f"the last {dropped:,} dropped")
    if settings.stored_rows(files[-1]) < settings.batch_size:
        facts.append(f"the last file has {counted(files[-1].rows, 'row')}")
    tensor = tensor_type(settings.dtype, (settings.batch_size, *settings.sample_shape))
    lines = [
        f"{counted(batch_set.sample_count, noun)} -> {len(files):,} x {tensor} "
        f"in {printable(batch_set.path)} ({', '.join(facts)})"
    ]
    if settings.subset:
        lines.append(f"This is a {settings.subset}.")
    if not (written.files_written or written.finished_now):
        lines.append("The set was already up to date.")
    if skipped:
        lines += ["Skipped:", reason_table(skipped, _SKIPPED_SHOWN)]
    if result.ignored:
        lines.append("Ignored: " + ", ".join(counted(count, kind) for kind, count in result.ignored.items()))
    return "\n".join(lines)


def share_summary(share: "ShareWritten") -> str:
    """For a shard that was not the last."""
    own = len(share.shard.share(share.file_count))
    kept = f" ({own - share.files_written:,} there already)" if share.files_written < own else ""
    rest = "another shard is still at work, and finishes it"
    if numbers := share.waiting_for:
        shards = f"shard{'s' if len(numbers) > 1 else ''} {_runs(numbers)}"
        rest = f"{counted(share.files_left, 'file')} to come from {shards}. The last to end finishes it"
    return (
        f"Shard {share.shard} is done: {own:,} of {counted(share.file_count, 'file')} "
        f"in {printable(share.folder)}{kept}.\nThe set is unfinished: {rest}."
    )


def _runs(numbers: Sequence[int]) -> str:
    """`0-3,7`, as `sbatch --array` takes it."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def video_summary(result: "PreprocessedVideo", config: str, cfg_options: Sequence[str]) -> str:
    """Which path ran and why, and the next step."""
    batch_set = result.written.batch_set
    path = "the tuned path, which covers this pipeline"
    if result.plain_because:
        path = f"mmaction2's own transforms, because {printable(result.plain_because)}"
    model = " ".join(map(shell_word, [config, *(["--cfg-options", *cfg_options] if cfg_options else [])]))
    weights = "--untrained" if batch_set.demo else "--checkpoint WEIGHTS.pth"
    return (
        f"{counted(batch_set.recipe['views'], 'view')} a video, by {path}.\n"
        f"Next: binfeed bench {shell_word(batch_set.path)} --model {model} {weights}"
    )


def next_step(batch_set: "BatchSet", *, ck: bool = False) -> str:
    model = batch_set.recipe.get("model") or "MODEL.onnx"
    command = "bench-ck --data" if ck else "bench"
    return f"Next: binfeed {command} {shell_word(batch_set.path)} --model {shell_word(model)}"
