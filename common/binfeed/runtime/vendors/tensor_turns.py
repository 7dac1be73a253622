"""The eight ways in which a tensor's rows and columns can be swapped and reversed."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Turn(NamedTuple):
    """What was done to a finished tensor, in this order."""

    transposed: bool = False
    rows_reversed: bool = False
    columns_reversed: bool = False

    def undo(self, tensor: NDArray[Any], layout: str) -> NDArray[Any]:
        """Give the tensor as it was before, in the same layout."""
        rows, columns = (1, 2) if layout == "nchw" else (0, 1)
        if self.rows_reversed:
            tensor = np.flip(tensor, rows)
        if self.columns_reversed:
            tensor = np.flip(tensor, columns)
        return tensor.swapaxes(rows, columns) if self.transposed else tensor


UPRIGHT = Turn()
TURNS = [Turn(*steps) for steps in product((False, True), repeat=3)]
