"""--ray, on a real cluster of two nodes."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from binfeed.batches.options import WriteOptions
from binfeed.batches.writer import write_set
from binfeed.core.errors import BinfeedError
from binfeed.core.execution.cluster import dispatch, ray_internals
from binfeed.core.execution.cluster.node_requirements import Expectation, NodeRequirements
from binfeed.core.execution.processes import Processes
from binfeed.data.images.decode import decoder_versions
from tests.support import cifar
from tests.support.cluster import (
    Complaining,
    Gated,
    Mortal,
    Treacherous,
    add_node,
    fenced_in,
    lines,
    node_id,
    two_nodes,
    wait_until,
)
from tests.support.images import class_folders
from tests.support.packed import photo, write_archive, write_parquet
from tests.support.sets import records, settings, snapshot, write

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the [ray] extra")

RAY, PLAIN = Path("ray set"), Path("plain")


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as started:
        yield started


@pytest.fixture
def both_ways(run, cluster):
    def compare(*words, ray=()):
        run(*words, "-o", PLAIN)
        result = run(*words, "-o", RAY, "--ray", cluster.address, *ray)
        assert snapshot(RAY) == snapshot(PLAIN)
        return result

    return compare


def test_a_killed_worker_costs_only_time(cluster, capfd):
    write(RAY, 200, Mortal("c0/99.jpg", times=1), ray=cluster.address)
    write(PLAIN, 200)
    assert snapshot(RAY) == snapshot(PLAIN)
    assert len(lines("deaths")) == 1
    assert len(set(lines("nodes"))) == 2
    assert len(lines("arrivals")) == len(set(lines("arrivals"))), "a process was set up twice"
    assert capfd.readouterr().out == ""


def test_the_nodes_warnings_are_shown_whole_and_once(cluster, capsys):
    write(RAY, 20, Complaining(), ray=cluster.address)
    shown = capsys.readouterr().err
    assert shown.count("Warning: on arrival,\nin two lines\n") == shown.count("Warning: at work\n") == 1


def test_a_ray_that_cannot_be_kept_from_outside_hosts_is_refused(monkeypatch):
    ray_internals.import_ray()
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with (
        pytest.raises(BinfeedError, match="from contacting outside hosts"),
        ray_internals.without_api_server(),
    ):
        pytest.fail("a node would have been started here")


def test_a_unit_that_always_kills_is_named_and_the_run_resumes(cluster, monkeypatch, capsys):
    monkeypatch.setattr(dispatch, "ATTEMPTS", 2)
    with pytest.raises(BinfeedError, match=r"died 2 times on test_2\.bin"):
        write(RAY, 12, Mortal("c0/9.jpg", times=2), ray=cluster.address, workers=1)
    assert not list(RAY.rglob("*.part"))
    assert write(RAY, 12, ray=cluster.address).files_written == 1
    write(PLAIN, 12)
    assert snapshot(RAY) == snapshot(PLAIN)


def test_a_sample_that_hangs_or_crashes_is_named(cluster):
    options = WriteOptions(ray=cluster.address)
    with pytest.raises(BinfeedError, match="2 of 4 images") as caught:
        write_set(RAY, settings(batch_size=2), records(4), Treacherous(), options, run=Processes(0.5))
    assert "c1/1.jpg  its worker crashed (Aborted)\n  c0/3.jpg  not decoded after 0.5 s" in str(caught.value)


@pytest.mark.slow
def test_a_node_with_other_libraries_gets_no_work_whenever_it_joins(cluster, run, capsys):
    Path("other/simplejpeg-0.1.dist-info").mkdir(parents=True)
    Path("other/simplejpeg-0.1.dist-info/METADATA").write_text("Name: simplejpeg\nVersion: 0.1\n")
    late, errors = [], []

    def has_warned():
        errors.append(capsys.readouterr().err)
        return "gets no work: it has simplejpeg 0.1, not" in "".join(errors)

    producer = Gated({record.source for record in records(40)}, node_id)
    options, needs = WriteOptions(ray=cluster.address), NodeRequirements(versions=decoder_versions)
    try:
        with ThreadPoolExecutor() as beside:
            writing = beside.submit(write_set, RAY, settings(), records(40), producer, options, needs=needs)
            try:
                wait_until(lambda: len(lines("waiting")) == 2)
                late.append(add_node(cluster, packages=Path("other").absolute()))
                wait_until(has_warned)
            finally:
                Path("go").touch()
        assert writing.result().files_written == 10
        assert len(set(lines("waiting"))) == 2
        assert late[0].node_id not in lines("waiting")

        class_folders(Path("photos"), {"cat": 1, "dog": 1})
        before = snapshot(RAY)
        words = ["--src", "photos", "-o", RAY, "--overwrite", "--ray", cluster.address]
        error = run("preprocess-volo", *words, ok=False).stderr
        assert "1 Ray node cannot do the work" in error
        assert "has simplejpeg 0.1, not" in error
        assert snapshot(RAY) == before
    finally:
        for node in late:
            cluster.remove_node(node)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_nodes_that_cannot_see_the_data_are_refused(cluster, run):
    only_here = os.open(class_folders(Path("photos"), {"cat": 1, "dog": 1}), os.O_RDONLY)
    try:
        error = run(
            "verify-dataset", f"/proc/self/fd/{only_here}/", "--ray", cluster.address, ok=False
        ).stderr
    finally:
        os.close(only_here)
    assert "2 Ray nodes cannot do the work" in error
    assert f"cannot see /proc/self/fd/{only_here}" in error


def test_a_copy_is_not_the_same_file_and_the_output_must_be_writable():
    Path("a.jpg").write_text("a")
    expectation = Expectation.of(NodeRequirements([Path("a.jpg")], writable=Path("out")))
    assert expectation.check_node() == "cannot write to out (No such file or directory)"
    Path("out").mkdir()
    assert expectation.check_node() is None
    os.utime("a.jpg", (1, 1))
    assert expectation.check_node() == "sees another a.jpg: its size or time differs"


def test_a_node_whose_code_differs_in_any_part_is_unfit(monkeypatch):
    expectation, read_bytes = Expectation.of(NodeRequirements()), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: b"" if path.name == "jpeg.py" else read_bytes(path))
    assert expectation.check_node().startswith("has binfeed ")


def test_images_are_verified_screened_and_written(both_ways, run, cluster):
    class_folders(Path("photos"), {"cat": 9, "dog": 10})
    Path("photos/cat/cat_3.jpg").write_text("<html>")
    result = both_ways(
        "preprocess-volo", "--src", "photos", "--batchsize", 4, "--on-error", "skip", "--tuned"
    )
    assert result.stdout.startswith("16 images -> 4 x")
    here = run("verify-dataset", "photos", "--json", ok=False).stdout
    assert run("verify-dataset", "photos", "--json", "--ray", cluster.address, ok=False).stdout == here
    assert [each["source"] for each in json.loads(here)["broken"]] == ["cat/cat_3.jpg"]


@pytest.mark.parametrize("name", ["a.tgz", "a.zip", "a.parquet"])
def test_packed_images_are_read_on_the_nodes(name, both_ways):
    pictures = {f"c{number % 2}/{number}.jpg": photo(number) for number in range(7)}
    write_parquet(name, pictures.values()) if name.endswith("parquet") else write_archive(name, pictures)
    assert both_ways("preprocess-images", name, "--size", 8, "--batch-size", 2).stdout.startswith("7 images")


def test_cifar_through_opencv_to_ck_s_layout(both_ways):
    cifar.write_pickles(Path("cifar"), cifar.cifar10_files())
    both_ways("preprocess-images", "cifar", "--recipe", "ck-mobilenet", "--format", "ck")


@pytest.mark.slow
def test_an_mmpretrain_config(both_ways):
    class_folders(Path("data/imagenet/val"), {"cat": 2})
    Path("data/imagenet/list.txt").write_text("cat/cat_0.jpg 1\ncat/cat_1.jpg 2\n")
    listed = [f"val_dataloader.dataset.{each}" for each in ("split=", "ann_file=list.txt", "data_prefix=val")]
    both_ways(
        "preprocess-images", "--config", "resnet18_8xb32_in1k", "--cfg-options", *listed, "--batch-size", 2
    )


@pytest.mark.skipif(not find_spec("mmaction"), reason="mmaction2 has no wheels for this machine")
def test_videos(both_ways, run):
    run("sample-videos", "-o", "demo")
    listed = ["--ann-file", "demo/list.txt", "--data-root", "demo", "--limit", 4]
    both_ways("preprocess-video", "--config", "demo/tsn.py", *listed, "--bts", 2)


@pytest.mark.slow
def test_a_dead_node_s_work_goes_to_the_others(cluster):
    doomed = add_node(cluster)

    def kill():
        try:
            wait_until(lambda: doomed.node_id in lines("waiting"))
        finally:
            cluster.remove_node(doomed, allow_graceful=False)
            Path("go").touch()

    killing = threading.Thread(target=kill)
    killing.start()
    try:
        write(RAY, 40, Gated({record.source for record in records(40)}, node_id), ray=cluster.address)
    finally:
        killing.join()
    write(PLAIN, 40)
    assert doomed.node_id in lines("waiting")
    assert snapshot(RAY) == snapshot(PLAIN)


_LOCAL_RUN = """
from pathlib import Path
import click
from binfeed.cli.command import Command
from tests.support.cluster import Gated
from tests.support.sets import write

@click.command(cls=Command, example="")
def main():
    write(Path("set"), 8, Gated({"c1/4.jpg"}), ray="local", workers=1)

main()
"""


def test_local_listens_on_loopback_only_and_ctrl_c_ends_it(cluster):
    import psutil  # Ray brings its own

    with fenced_in() as environment:
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", _LOCAL_RUN], env=os.environ | environment, **piped
        ) as run:
            try:
                wait_until(lambda: lines("waiting") or run.poll() is not None)
                family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
                hosts = {each.laddr.ip for process in family for each in process.net_connections("inet")}
                run.send_signal(signal.SIGINT)
                out, error = run.communicate(timeout=60)
            finally:
                run.kill()
    assert hosts
    assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert (run.returncode, out) == (130, "")
    assert "Traceback" not in error
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in family))
    assert not list(Path("set").rglob("*.part"))
    assert write(Path("set"), 8).files_written == 1


def test_ctrl_c_cancels_the_tasks_of_a_cluster_that_lives_on(cluster):
    def interrupt():
        wait_until(lambda: lines("waiting"))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        write(RAY, 4, Gated({"c1/1.jpg"}), ray=cluster.address)
    wait_until(lambda: not Path("/proc", lines("waiting")[0], "cwd").exists())
    assert not list(RAY.rglob("*.part"))


def test_an_address_where_nobody_answers(run, cluster):
    class_folders(Path("photos"), {"cat": 1, "dog": 1})
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        error = run("verify-dataset", "photos", "--ray", address, ok=False).stderr
    assert f"Cannot reach a Ray cluster at {address}: Connection refused" in error


@pytest.mark.parametrize("address", ["", "localhost", "ray://localhost:10001", "localhost:99999"])
def test_what_is_no_address_is_wrong_usage(run, address):
    assert run("verify-dataset", ".", "--ray", address, ok=False).exit_code == 2
