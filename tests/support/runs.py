"""Run folders with chosen outputs."""

from pathlib import Path

import numpy as np

from binfeed.commands.compare import compare_runs
from binfeed.core.publishing import drafting
from binfeed.core.sample import Sample
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.run import ModelInfo, OutputInfo, Result, Run, SetInfo
from binfeed.verdict.run_folder import MARKDOWN, RUN_FOLDER, outputs_name
from binfeed.verdict.run_folder import write_run as write_record


def figure_of(result, name="top1"):
    """The value of a result's figure, or None if it has none."""
    return result.figures[name].value if name in result.figures else None


def scores_for(classes, width=10):
    """Logits whose largest is in each of these columns."""
    scores = np.full((len(classes), width), -1, np.float32)
    scores[np.arange(len(classes)), classes] = 4
    return scores


def write_run(
    folder, by_size, labels, *, sources=None, throughputs=None, facts=None, untrained=False, **fields
):
    """`by_size` maps a batch size to its outputs or None. `facts` are the set's, and `fields` the run's."""
    count = len(labels) if labels is not None else len(sources or next(iter(by_size.values())))
    usual_facts = {
        "path": "gone",
        "identity": "0",
        "samples": count,
        "skipped": 0,
        "demo": False,
        "recipe": {},
    }
    speeds = throughputs or {}
    usual = {
        "model": ModelInfo(name="net", sha256=None, untrained=untrained),
        "backend": "torch",
        "device": "cpu",
        "device_name": "cpu",
        "precision": "float32",
        "versions": {},
        "batch_set": SetInfo(**usual_facts | (facts or {})),
        "command": f"binfeed bench set -o {folder}",
        "created": "2026-01-01T00:00:00+00:00",
        "machine": {"cpu": "one"},
        "results": [
            Result(
                batch_size=size,
                samples=count,
                throughput=speeds.get(size),
                latency_ms=None,
            )
            for size in by_size
        ],
    }
    with drafting(RUN_FOLDER, Path(folder)) as draft:
        for size, scores in by_size.items():
            for index, array in enumerate(scores if isinstance(scores, list) else [scores]):
                if array is not None:
                    np.save(draft.file(outputs_name(size, index)), array)
        sources = [str(number) for number in range(count)] if sources is None else list(sources)
        draft.file(MARKDOWN).touch()
        targets = [None] * count if labels is None else np.asarray(labels).tolist()
        write_record(draft, Run(**usual | fields), list(map(Sample, sources, targets)), np.arange(count))
        draft.publish()
    return Path(folder)


def write_outputs(folder, arrays, labels=None, **fields):
    """A run at batch size 8 with one output, or a dict of them. A `task` among the fields is stated."""
    arrays = arrays if isinstance(arrays, dict) else {"y": arrays}
    outputs = [
        OutputInfo(name=name, shape=list(array.shape[1:]), dtype=array.dtype.name, metric="tensor")
        for name, array in arrays.items()
    ]
    fields.setdefault("sources", list(map(str, range(len(next(iter(arrays.values())))))))
    fields.setdefault("task_is_stated", bool(fields.get("task")))
    return write_run(folder, {8: list(arrays.values())}, labels, outputs=outputs, **fields)


def judged(before, after, labels=None, **gates):
    """The comparison of the runs `a` and `b` with these outputs, each an array or a dict of them."""
    a, b = write_outputs("a", before, labels), write_outputs("b", after, labels)
    return compare_runs(a, b, Gates(**gates))
