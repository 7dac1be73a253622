"""What tells runs apart: their names, speed, settings, and whatever bears on reading the figures."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from binfeed.core.decoding import NO_DECODING
from binfeed.core.doubts import LEFT_OUT
from binfeed.core.text import counted, some_names
from binfeed.recipes.recipe import recipe_title
from binfeed.reports.run import caveats, model_title
from binfeed.verdict.comparison.align import Pairing, width
from binfeed.verdict.comparison.result import Difference, Row, Side, SpeedUp
from binfeed.verdict.run import Run

_UNSTATED = "unstated"
# The backends' own titles would cost the import of their libraries. Any other goes by its name.
_RUNTIMES = {
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "tensorrt": "TensorRT",
    "litert": "LiteRT",
}


def run_names(sides: Sequence[Side]) -> list[str]:
    """Name runs by runtime and precision, as "OpenVINO INT8". Namesakes add the first thing that differs."""
    marks = [_marks(side, place) for place, side in enumerate(sides, 1)]
    names = [own[0] for own in marks]
    for further in list(zip(*marks, strict=True))[1:]:
        pairs = list(zip(names, further, strict=True))
        names = [
            f"{name} ({mark})" if pairs.count((name, mark)) < names.count(name) else name
            for name, mark in pairs
        ]
    return names


def _marks(side: Side, place: int) -> list[str]:
    """List what could tell a run from others, the most telling first."""
    run = side.record
    name = _RUNTIMES.get(run.backend, run.backend)
    if not run.precision.startswith("unknown"):
        name += " " + run.precision.partition(" (")[0].replace("uint8", "UINT8").replace("int8", "INT8")
    hardware, recipe = run.device_name or run.device, recipe_title(run.batch_set.recipe)
    model, folder = Path(run.model.name).name, Path(side.path).name
    return [name, run.device, run.precision, model, recipe, hardware, folder, side.path, f"run {place}"]


def speed_ups(reference: Run, run: Run) -> list[SpeedUp]:
    """Compare the throughput at each batch size that both have timed, and not by an emulation."""
    if reference.emulated or run.emulated:
        return []
    timed = {result.batch_size: result for result in reference.results}
    return [
        SpeedUp(
            batch_size=after.batch_size,
            reference=before.throughput,
            run=after.throughput,
            ratio=after.throughput / before.throughput,
            unstable=any(each.latency_ms and each.latency_ms.unstable for each in (before, after)),
        )
        for after in run.results
        if (before := timed.get(after.batch_size)) and before.throughput and after.throughput
    ]


def differences(reference: Run, run: Run) -> list[Difference]:
    before, after = _settings(reference), _settings(run)
    found = [
        Difference(name, before.get(name, _UNSTATED), after.get(name, _UNSTATED))
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    # Each backend lists its own libraries, so one that only one run names is no news.
    return found + [
        Difference(f"{name} version", version, run.versions[name])
        for name, version in reference.versions.items()
        if run.versions.get(name, version) != version
    ]


def _settings(run: Run) -> dict[str, str]:
    return {
        "model": model_title(run),
        "model SHA-256": (run.model.sha256 or "unknown")[:16],
        "backend": run.backend,
        "device": run.device if run.device_name in ("", run.device) else f"{run.device} ({run.device_name})",
        "precision": run.precision,
        **{name.replace("_", " "): str(value) for name, value in vars(run.decoding or NO_DECODING).items()},
        "batch set identity": run.batch_set.identity[:16],
        **dict(_flattened("recipe", run.batch_set.recipe | {"changed": None})),  # the steps themselves tell
    }


def _flattened(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Flatten a recipe. Steps go by their type, so that one more does not make all the later ones differ."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(f"{name} {key.replace('_', ' ')}", item)
    elif value and isinstance(value, list) and all(isinstance(step, dict) for step in value):
        types = [str(step.get("type")) for step in value]
        yield name, ", ".join(types)
        for place, (kind, step) in enumerate(zip(types, value, strict=True)):
            repeat = types[: place + 1].count(kind)
            arguments = {key: item for key, item in step.items() if key != "type"}
            yield from _flattened(f"{name} {kind}" + (f" ({repeat})" if repeat > 1 else ""), arguments)
    elif value is not None:
        yield name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def notes(pairing: Pairing, rows: Sequence[Row], speeds: Sequence[SpeedUp]) -> list[str]:
    reference, run = pairing.reference.run, pairing.run.run
    return [
        *_output_notes(pairing, rows[0]),
        *_speed_notes(reference, run, speeds),
        *_risk_notes(run),
    ]


def _risk_notes(run: Run) -> Iterator[str]:
    counts = {"planned looks": len(run.looks.counts) if run.looks else 1, "candidates": run.candidates}
    if several := [f"all {count} {what}" for what, count in counts.items() if count > 1]:
        yield f"Intervals are widened, so that 95% holds for {' and '.join(several)} together."


def both_caveats(reference: Run, run: Run) -> list[str]:
    """Repeat what each run said of itself, since it bears on the verdict too."""
    of_reference, of_run = caveats(reference), caveats(run)
    whose = dict.fromkeys(of_reference, "Reference")
    whose |= {line: "Both runs" if line in of_reference else "Run" for line in of_run}
    return [f"{side}: {line}" for line, side in whose.items()]


def qualifiers(reference: Run, run: Run) -> list[str]:
    """Give the few words that go wherever the verdict goes."""
    words = []
    for side in (reference, run):
        if side.batch_set.demo:
            words.append("only a demonstration")
        if side.looks and side.stopped_early:
            words.append(f"from {side.batch_set.samples:,} of {side.looks.counts[-1]:,} samples")
        if side.mismatches:
            words.append("a mismatch allowed")
        words += [f"accepted {each.name}" for each in side.caveats if each.name != LEFT_OUT]
    return list(dict.fromkeys(words))


def _output_notes(pairing: Pairing, row: Row) -> Iterator[str]:
    reference, run = pairing.reference, pairing.run
    widths = f"The reference has {width(reference):,} outputs a sample and the run {width(run):,}"
    for place, output in enumerate(row.each_output):
        if output.fault and not place and output.agreement and width(reference) and width(run):
            yield f"{widths}, so only predictions are compared. Check that they number their classes alike."
        elif output.fault:
            yield f"The values of the output {output.name} are not compared: {output.fault}."
        elif output.difference and (kinds := output.difference.kinds):
            effect = "the differences mean little. Predictions and accuracy are not affected"
            if set(kinds) == {"logits", "probabilities"}:
                effect = "both are compared as probabilities"
            yield f"The reference gives {kinds[0]} and the run {kinds[1]}, so {effect}."
    if pairing.column_shift and row.outputs:
        yield f"{widths}: the wider one's first is a background class, and the others are lined up."
    if pairing.label_shift:
        yield f"The run's labels are the reference's {pairing.label_shift:+}. Classes go by the reference's."
    unpaired = (each for n, each in enumerate(run.run.outputs) if n not in pairing.partners.values())
    if extra := [each.name for each in unpaired if not (run.run.decoding and each.metric == run.run.task)]:
        yield f"Only the run has {some_names(extra)}, which nothing judges."
    if (distinct := int(pairing.distinct.sum())) < len(pairing.order):
        yield (
            f"The {len(pairing.order):,} samples hold only {counted(distinct, 'different tensor')}, and each "
            "counts once in the points and the intervals."
        )


def _speed_notes(reference: Run, run: Run, speeds: Sequence[SpeedUp]) -> Iterator[str]:
    if reference.emulated or run.emulated:
        yield "No speed-up: the precision is emulated."
        return
    if not speeds:
        sides = {"the reference": reference, "the run": run}
        untimed = [name for name, side in sides.items() if not any(r.throughput for r in side.results)]
        cause = f"{untimed[0]} has no timings" if untimed else "the runs timed no batch size in common"
        yield f"No speed-up: {'neither run has timings' if len(untimed) == 2 else cause}."
        return
    methods = _timing_method(reference), _timing_method(run)
    if methods[0] != methods[1]:
        yield f"Speed was measured differently: the reference {methods[0]}, and the run {methods[1]}."
    if len(compute_only := [side for side in (reference, run) if side.timed_by == "tool, compute only"]) == 1:
        whose, effect = ("run", "high") if compute_only[0] is run else ("reference", "low")
        yield (
            f"The speed-up is too {effect}: the {whose}'s time is {compute_only[0].backend}'s compute time "
            "alone, without the copies to and from the device, and the other time is of whole calls."
        )
    if not all(side.machine and side.timed_by == "binfeed" for side in (reference, run)):
        yield "The runs do not both record where they were timed, so the machines may differ."
    elif reference.machine != run.machine:
        machines = (", ".join(side.machine.values()) for side in (reference, run))
        yield "The runs were timed on different machines: the reference on {}; the run on {}.".format(
            *machines
        )


def _timing_method(run: Run) -> str:
    if run.timed_by != "binfeed":
        return f"by {'the device' if run.backend == 'command' else run.backend}'s own clock"
    if any(result.gpu and result.gpu.overlapped for result in run.results):
        return "with copies and compute overlapped"
    return "host to host, one call at a time"
