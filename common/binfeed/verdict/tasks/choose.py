"""Chooses a model's task. A shape can rule a task out, but never decides it."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from binfeed.core.decoding import DETECTION, Decoding
from binfeed.core.errors import BinfeedError
from binfeed.core.sample import Target, class_labels
from binfeed.core.text import tensor_type
from binfeed.verdict.tasks import TASKS, classification, tensor
from binfeed.verdict.tasks.task import Task, are_all


def task_named(name: str | None) -> Task[Any]:
    """Give the task of this name. One that is unknown, as a later version's may be, is `tensor`."""
    task: Task[Any] = import_module(TASKS[name]).TASK if name in TASKS else tensor.TASK
    return task


def decoding_task(
    named: str | None, own: str | None, decoding: Decoding, targets: Sequence[Target | None] = ()
) -> Task[Any] | None:
    """Find the task if it is one that decodes: `named`, by --decoder, the model's `own`, or by labels."""
    name = named or (DETECTION if decoding.decoder else own)
    task = _with_target_type(targets) if name is None and targets else task_named(name)
    return task if task.decodes else None


def stated_task(named: str | None, own: str | None, sample_output: NDArray[Any]) -> Task[Any] | None:
    """Find the task that --task has `named`, else the model's `own`, if that reads its main output."""
    if (name := named or own) in TASKS and (task := task_named(name)).reads(sample_output):
        return task
    if named:
        raise BinfeedError(
            f"--task {named} does not fit the model, whose main output for a sample is "
            f"{tensor_type(sample_output.dtype, sample_output.shape)}. Name another task, or choose another "
            "output with --output-name."
        )
    return None


def task_of_labels(targets: Sequence[Target | None], sample_output: NDArray[Any]) -> Task[Any]:
    """Find the task of a model that says nothing of itself, by the kind of its labels."""
    if (labels := class_labels(targets)) is not None:
        return classification.TASK if classification.can_score(sample_output, labels) else tensor.TASK
    task = _with_target_type(targets)
    return task if not task.decodes and task.reads(sample_output) else tensor.TASK


def _with_target_type(targets: Sequence[Target | None]) -> Task[Any]:
    return next((task for task in map(task_named, TASKS) if are_all(targets, task.target_type)), tensor.TASK)
