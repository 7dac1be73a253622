"""A folder's lock, on file systems that have none, or want a descriptor that can write."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from binfeed.core.doubts import DoubtError, accepting, gathering_caveats
from binfeed.core.locks import holding


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EBADF])
def test_a_folder_that_cannot_be_held_is_a_doubt(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(DoubtError, match=r"out cannot be locked.*--accept no-locks"), holding(Path("out")):
        pass
    with accepting(["no-locks"]), gathering_caveats() as caveats, holding(Path("out")):
        assert [caveat.name for caveat in caveats] == ["no-locks"]
