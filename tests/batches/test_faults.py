"""Real faults, each in a process of its own."""

import errno
import fcntl
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from binfeed import BinfeedError, open_batches
from binfeed.core.doubts import accepting
from tests.support.sets import Samples, snapshot, write

OUT = Path("set")
NOBODY = 65534
PATIENCE_S = 60

# Forking from a clean server costs milliseconds, so a test can afford dozens of processes.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["pytest", "binfeed.batches.writer", "numpy.random"])


def _report(pipe, action, args):
    try:
        pipe.send(action(pipe, *args))
    except (BinfeedError, KeyboardInterrupt) as error:
        pipe.send(f"{type(error).__name__}: {error}")


@contextmanager
def child(action, *args):
    """Run `action(pipe, *args)`. Yield its process, and a function that receives its next message."""
    ours, theirs = processes.Pipe()
    process = processes.Process(target=_report, args=(theirs, action, args))
    process.start()
    theirs.close()

    def receive():
        assert ours.poll(PATIENCE_S)
        return ours.recv()

    try:
        yield process, receive
    finally:
        process.kill()
        process.join()


def outcome(action, *args):
    with child(action, *args) as (_, receive):
        return receive()


def fresh(*args, **choices):
    write(Path("fresh"), *args, **choices)
    return snapshot(Path("fresh"))


def _write_slowly(pipe, pause_s, count, batch_size):
    class Slow(Samples):
        def prepare(self, sample_count):
            pipe.send("started")

        def fill(self, record, row):
            time.sleep(pause_s)
            super().fill(record, row)

    return write(OUT, count, Slow(), workers=3, batch_size=batch_size).files_written


@pytest.mark.parametrize("seed", range(3))
def test_kills_at_random_moments_do_not_change_the_result(seed):
    moments = random.Random(seed)
    expected = fresh(600)
    for _ in range(5):
        with child(_write_slowly, 0.002, 600, 4) as (_, receive):
            receive()
            time.sleep(moments.uniform(0, 0.06))
        assert all(path.read_bytes() == expected[path.name] for path in OUT.glob("*.bin"))
    write(OUT, 600)
    assert snapshot(OUT) == expected


def _die_at_step(pipe, step, choices):
    steps = itertools.count()

    def watch(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.remove", "os.rename", "os.mkdir", "os.rmdir")) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    return write(OUT, 5, workers=1, **choices).files_written


def _damaged():
    write(OUT)
    for name in ("plan.json", "manifest.json"):
        (OUT / ".binfeed" / name).write_text("{")


def _failed():
    with pytest.raises(BinfeedError, match="cannot be read"):
        write(OUT, 10, Samples(["c0/9.jpg"]), workers=1)


@pytest.mark.parametrize(
    ("start", "choices"),
    [
        (lambda: write(OUT), {"existing": "overwrite"}),
        (_damaged, {"existing": "overwrite"}),
        (lambda: write(OUT, demo=True), {}),
        (_failed, {}),
    ],
    ids=["finished", "damaged", "demo", "failed"],
)
def test_the_same_command_recovers_from_a_kill_at_every_step_of_a_replacement(start, choices):
    expected = fresh(5)
    start()
    OUT.rename("old")
    for step in itertools.count():
        shutil.copytree("old", OUT)
        with suppress(EOFError):
            assert outcome(_die_at_step, step, choices) == 2
            break
        write(OUT, 5, **choices)
        assert snapshot(OUT) == expected, step
        shutil.rmtree(OUT)
    assert step > 20


def test_ctrl_c_does_not_wait_for_the_files_in_progress():
    with child(_write_slowly, 0.05, 20_000, 10_000) as (process, receive):
        receive()
        while len(list(OUT.rglob("*.part"))) < 2:
            time.sleep(0.005)
        os.kill(process.pid, signal.SIGINT)
        assert receive() == "KeyboardInterrupt: "
    assert not [*OUT.rglob("*.part"), *OUT.glob("*.bin")]


def test_a_second_writer_is_turned_away_and_a_dead_one_holds_no_lock():
    with child(_write_slowly, PATIENCE_S, 10, 4) as (_, receive):
        receive()
        with pytest.raises(BinfeedError, match="Another run is writing to set"):
            write(OUT, existing="overwrite")
    assert write(OUT).files_written == 3


def test_a_file_system_without_locks_is_a_doubt(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(BinfeedError, match=r"set cannot be locked \(No locks available\).*--accept no-locks"):
        write(OUT)
    with accepting(["no-locks"]):
        assert write(OUT).files_written == 3
    assert [caveat.name for caveat in open_batches(OUT).caveats] == ["no-locks"]


def _write_under_limit(pipe, limit):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    return write(OUT, sample_shape=(1000,)).files_written


@pytest.mark.parametrize(("limit", "name"), [(100, "sources.jsonl"), (10_000, ".bin")])
def test_a_write_that_the_disk_refuses_is_named_and_can_be_resumed(limit, name):
    message = outcome(_write_under_limit, limit)
    assert message.startswith("BinfeedError: Cannot write set/")
    assert f"{name}: File too large" in message
    assert not [*OUT.rglob("*.part"), *OUT.rglob("*.draft"), *OUT.glob("*.bin")]
    write(OUT, sample_shape=(1000,))
    assert snapshot(OUT) == fresh(sample_shape=(1000,))


def test_a_set_too_large_for_the_disk_is_refused_before_the_old_one_is_deleted():
    write(OUT)
    before = snapshot(OUT)
    with pytest.raises(
        BinfeedError, match=r"Not enough space for set: it needs 48000\.0 TB.*would be replaced"
    ):
        write(OUT, 10, producer := Samples(), sample_shape=(10**15,), existing="overwrite")
    assert (snapshot(OUT), producer.prepared) == (before, [])


def test_the_space_of_the_old_set_counts_unless_it_is_linked_elsewhere(monkeypatch):
    write(OUT, sample_shape=(25_000,))
    real = os.statvfs(OUT)
    nearly_full = os.statvfs_result((*real[:4], 200_000 // real.f_frsize, *real[5:]))
    monkeypatch.setattr(os, "statvfs", lambda _: nearly_full)
    assert write(OUT, sample_shape=(25_000,), existing="overwrite").files_written == 3
    os.link(OUT / "test_0.bin", "backup.bin")
    with pytest.raises(BinfeedError, match="Not enough space"):
        write(OUT, sample_shape=(25_000,), existing="overwrite")


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_a_disk_that_fills_up_during_the_run(small_disk):
    class Crowded(Samples):
        def prepare(self, sample_count):
            (small_disk / "other").write_bytes(bytes(1_400_000))

    with pytest.raises(BinfeedError, match=r"No space left on device\. Free some space"):
        write(small_disk / OUT, 10, Crowded(), sample_shape=(25_000,))
    (small_disk / "other").unlink()
    write(small_disk / OUT, sample_shape=(25_000,))
    assert snapshot(small_disk / OUT) == fresh(sample_shape=(25_000,))


def _write_as_a_user(pipe, folder, choices):
    if os.getuid() == 0:  # root may write anywhere
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    return write(folder, **choices).files_written


@pytest.fixture
def read_only_set(tmp_path):
    write(OUT)
    tmp_path.chmod(0o755)
    paths = [OUT, *OUT.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    yield
    for path in paths:
        path.chmod(0o755)


@pytest.mark.usefixtures("read_only_set")
def test_a_read_only_set_is_recognised_as_finished_and_cannot_be_replaced():
    assert outcome(_write_as_a_user, OUT, {}) == 0
    for folder in (OUT, OUT / "inner"):
        message = outcome(_write_as_a_user, folder, {"existing": "overwrite"})
        assert message.startswith(f"BinfeedError: Cannot write {folder}: Permission denied. Change its")
    assert len(list(open_batches(OUT).read())) == 3
