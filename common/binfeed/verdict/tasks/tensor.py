"""The task for outputs of no known meaning, which pass by default only if they are equal."""

from typing import Any

from numpy.typing import NDArray

from binfeed.core.text import tensor_type
from binfeed.verdict.tasks.task import Scorer, Scoring, Task


class Tensor(Task[NDArray[Any]]):
    name = "tensor"

    def scorer(self, sample_output: NDArray[Any], scoring: Scoring) -> Scorer:
        output = tensor_type(sample_output.dtype, sample_output.shape)
        return Scorer(scoring, f"a sample's output, {output}, is not read as class scores")


TASK = Tensor()
