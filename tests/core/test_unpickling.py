import contextlib
import io
import os
import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binfeed.core.unpickling import TruncatedPickleError, UnreadablePickleError, load_plain_data
from tests.support.cifar import python2_pickle

# From Python 2.7.18 and numpy 1.16.6: cPickle.dumps({"labels": [1, 2], "data": np.zeros((1, 3), "u1")}, 2)
PYTHON_2 = (
    b"\x80\x02}q\x01(U\x06labelsq\x02]q\x03(K\x01K\x02eU\x04dataq\x04cnumpy.core.multiarray\n_reconstruct\nq\x05"
    b"cnumpy\nndarray\nq\x06K\x00\x85U\x01b\x87Rq\x07(K\x01K\x01K\x03\x86cnumpy\ndtype\nq\x08U\x02u1K\x00K\x01"
    b"\x87Rq\t(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x03\x00\x00\x00tbu."
)


def load(data):
    return load_plain_data(io.BytesIO(data), len(data), arrays=True)


class Reduced:
    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


def forged_array(shape, dtype, data):
    return pickle.dumps(Reduced(np.ndarray, ((0,),), (1, shape, dtype, False, data)))


def test_the_fixtures_are_python_2s_own_bytes():
    assert python2_pickle({"labels": [1, 2], "data": np.zeros((1, 3), "u1")}) == PYTHON_2
    assert load(PYTHON_2)[b"data"].values.tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_keep_their_values(protocol):
    grid = np.arange(200, 212).reshape(3, 4)
    arrays = [grid.astype("u1"), grid.astype(">i4"), np.asfortranarray(grid), grid[:0], np.array(["a", "bé"])]
    *loaded, number = load(pickle.dumps([*arrays, np.int64(7)], protocol))
    assert [each.values.tolist() for each in loaded] == [each.tolist() for each in arrays]
    assert (type(number), number) == (int, 7)


@pytest.mark.parametrize("protocol", range(6))
def test_no_code_runs_even_inside_an_object_array(protocol):
    call = Reduced(os.mkdir, ("ran",))
    for value in (call, np.array([call], object)):
        with pytest.raises(UnreadablePickleError, match=r"asks for posix\.mkdir"):
            load(pickle.dumps(value, protocol))
    assert not Path("ran").exists()


REFUSED = {
    "bytes as pointers": forged_array((1,), np.dtype(object), b"A" * 8),
    "a list shorter than its shape": forged_array((1000,), np.dtype(object), [1]),
    "a huge shape": forged_array((1 << 31, 3072), np.dtype("u1"), b"1"),
    "a negative shape": forged_array((-1, -1), np.dtype("u1"), b"1"),
    "objects in a field": pickle.dumps(np.zeros(1, [("a", object)])),
    "fields added to uint8": pickle.dumps(
        Reduced(np.dtype, ("u1",), (3, "|", None, ("a",), {"a": (np.dtype(object), 0)}, 8, 1, 0))
    ),
    "a huge type": pickle.dumps(Reduced(np.dtype, ("(100000,100000)u1",))),
    "a huge string": b"\x80\x04\x8e" + struct.pack("<Q", 1 << 33) + b".",
    "a huge bytearray": b"\x80\x05\x96" + struct.pack("<Q", 1 << 30) + b".",
    "a huge frame": b"\x80\x04\x95" + struct.pack("<Q", 1 << 33) + b".",
    "bytes by number": pickle.dumps(Reduced(bytes, (1 << 30,)), 2),
    "one text made into bytes often": b"c_codecs\nencode\nq\x00(V"
    + b"a" * 50_000
    + b"\nVlatin1\ntq\x01"
    + b"h\x00h\x01R" * 1000
    + b".",
    "a changed stand-in": b"cnumpy\ndtype\nN}Vrestore\nNs\x86b.",
    "a deep key": b"})" + b"\x85" * 20_000 + b"Ns.",
    "an instance": b"(inumpy\nndarray\n.",
    "an extension code": b"\x80\x02\x82\x01.",
}


@pytest.mark.parametrize("name", REFUSED)
def test_forgeries_are_refused_in_little_memory(name):
    tracemalloc.start()
    try:
        with pytest.raises(UnreadablePickleError):
            load(REFUSED[name])
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_claims_that_need_no_memory_get_none():
    assert load(b"K\x07r\xff\xff\xff\x7f.") == 7
    assert load(pickle.dumps(Reduced(np.ndarray, ((1 << 40,), "O", b"A" * 8)))).values == []


def test_every_cut_is_called_truncated():
    for length in range(len(PYTHON_2)):
        with pytest.raises(TruncatedPickleError):
            load(PYTHON_2[:length])


@settings(max_examples=300)
@given(st.integers(0, len(PYTHON_2) - 1), st.binary(min_size=1, max_size=3))
def test_damage_raises_nothing_unexpected(at, noise):
    with contextlib.suppress(UnreadablePickleError):
        load(PYTHON_2[:at] + noise + PYTHON_2[at + 1 :])
