import os
import tempfile
from pathlib import Path

import pytest

from binfeed.core.errors import BinfeedError
from binfeed.core.files import abandoned_drafts, cache_folder, replacing, write_json, write_lines


def test_a_file_appears_only_when_it_is_whole():
    path = Path("new/folder/file")
    with replacing(path) as draft:
        draft.write_text("whole")
        assert not path.exists()
        assert abandoned_drafts(path.parent) == [draft]
    assert (os.listdir(path.parent), path.read_text()) == (["file"], "whole")


def test_a_failed_write_keeps_the_old_file():
    def interrupted():
        yield "new"
        raise KeyboardInterrupt

    write_json(Path("file"), 1)
    with pytest.raises(KeyboardInterrupt):
        write_lines(Path("file"), interrupted())
    assert (os.listdir(), Path("file").read_text()) == (["file"], "1\n")


def test_undecodable_names_are_written_back_as_they_were():
    write_lines(Path("file"), ["caf\udce9", "é"])
    assert Path("file").read_bytes() == b"caf\xe9\n\xc3\xa9\n"


def test_a_link_is_written_through():
    Path("link").symlink_to("file")
    write_lines(Path("link"), ["new"])
    assert (Path("link").is_symlink(), Path("file").read_text()) == (True, "new\n")


@pytest.mark.parametrize("name", [".", "pipe", "file/inner"])
def test_what_cannot_become_a_file_is_named_and_left_alone(name):
    os.mkfifo("pipe")
    Path("file").touch()
    with pytest.raises(BinfeedError, match=f"Cannot write {name}: "):
        write_lines(Path(name), ["new"])
    assert (sorted(os.listdir()), Path("pipe").is_fifo()) == (["file", "pipe"], True)


def test_cache_folders_in_order_of_preference(tmp_path, monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", str(tmp_path / "chosen"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cache_folder("x") == tmp_path / "chosen/x"
    monkeypatch.delenv("BINFEED_CACHE")
    assert cache_folder("x") == tmp_path / "user/binfeed/x"

    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    private = tmp_path / f"binfeed-{os.getuid()}"
    assert cache_folder("x") == private / "x"
    private.chmod(0o777)
    with pytest.raises(BinfeedError, match="Others can write"):
        cache_folder("x")
