"""TensorRT's vectorised CHW4 format, in which up to four channels lie in memory as N x H x W x 4.

binfeed knows such an input by that shape, so that a batch is copied as it is. Only TensorRT's own calls
get the dimensions N x C x H x W.
"""

from binfeed.backends.trt.profiles import Shape

CHANNELS = 4
DLA_ROW_BYTES = 64


def is_one_vector_a_pixel(dimensions: Shape) -> bool:
    return len(dimensions) == 4 and 0 < dimensions[1] <= CHANNELS


def in_memory(dimensions: Shape) -> Shape:
    return (dimensions[0], *dimensions[2:], CHANNELS)


def as_dimensions(shape: Shape, channels: int) -> Shape:
    return (shape[0], channels, *shape[1:-1])
