"""The picture that self-checks use."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def noise(height: int, width: int, colours: int) -> NDArray[np.uint8]:
    """Fixed random pixels, in which any change of arithmetic shows. numpy.random is slow to import."""
    data = hashlib.shake_128(b"binfeed").digest(height * width * colours)
    return np.frombuffer(data, np.uint8).reshape(height, width, colours)
