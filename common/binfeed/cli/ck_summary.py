"""A CK benchmark as the terminal shows it."""

from binfeed.core.text import counted, printable, tensor_type
from binfeed.runtime.vendors.ck.benchmark import CkRun


def ck_summary(run: CkRun) -> str:
    settings, timer, backend = run.settings, run.timer, run.backend
    loading = settings.loading
    tensor = tensor_type(loading.input_type, (settings.batch_size, *loading.sample_shape))
    lines = [
        *([] if settings.silent else _predictions(run)),
        f"Model:    {run.model}" + (f" (said to be {run.model_type})" if run.model_type else ""),
        f"Backend:  {backend.name} on {backend.device} ({backend.device_name}), {backend.precision}",
        f"Images:   {len(settings.images):,} from {settings.folder}, as {settings.batch_count:,} x {tensor}",
        f"Speed:    {timer['avg_fps']:,.1f} images/s, {timer['batch_time_ms']:,.2f} ms a batch"
        + (" (one batch, with no warm-up)" if settings.batch_count == 1 else ""),
        f"Accuracy: {_accuracy(run)}",
        *(f"Caveat:   {caveat}" for caveat in run.caveats),
        f"Results:  {run.results}",
        f"Timer:    {run.timer_file}",
    ]
    return "\n".join(map(printable, lines))


def _accuracy(run: CkRun) -> str:
    if run.no_accuracy_reason:
        return f"none, because {run.no_accuracy_reason}"
    figures = f"top-1 {run.timer['accuracy_top1']:.2%}, top-5 {run.timer['accuracy_top5']:.2%}"
    caveat = ". These are the sample photos, so it only shows that the path works" if run.demo else ""
    images = counted(len(set(run.settings.images)), "image")
    return f"{figures} on {images}, by {run.settings.truth_file}{caveat}"


def _predictions(run: CkRun) -> list[str]:
    return [
        f"{name}, class {frame['class_correct']}: "
        + "; ".join(f"{each['prob']:.2f} {each['name']}" for each in frame["topn"])
        for name, frame in run.timer.get("frame_predictions", {}).items()
    ]
