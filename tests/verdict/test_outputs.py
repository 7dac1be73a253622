import re
from pathlib import Path

import numpy as np

from binfeed.core.arrays import row_chunks


def resident_kb(name):
    return int(re.search(rf"/{name}\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.DOTALL)[1])


def test_reading_stored_outputs_in_chunks_leaves_none_of_them_in_memory():
    np.save("outputs.npy", np.ones((2000, 1000), np.float32))
    outputs = np.load("outputs.npy", mmap_mode="r")[:, 1:]
    assert outputs.sum(dtype=np.float64) == 2000 * 999
    assert resident_kb("outputs.npy") > 7000
    assert sum(outputs[rows].sum() for rows in row_chunks(outputs)) == 2000 * 999
    assert resident_kb("outputs.npy") == 0


def test_changes_to_a_private_mapping_outlast_the_reading():
    np.save("outputs.npy", np.zeros((2000, 1000), np.float32))
    outputs = np.load("outputs.npy", mmap_mode="c")
    outputs[:] = 1
    assert sum(outputs[rows].sum() for rows in row_chunks(outputs)) == outputs.size
