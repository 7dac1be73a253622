"""Pillow's resize, the crop and the normalisation in one compiled call. Its modules load numba."""
