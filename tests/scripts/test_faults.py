"""Faults as a user meets them: the real command in its own process, on real image files."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

from binfeed import open_batches
from tests.support.images import class_folders, save_picture
from tests.support.sets import snapshot

OUT = Path("set")
NOBODY = 65534


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = class_folders(tmp_path_factory.mktemp("val"), {"cat": 120, "dog": 120})
    (root / "cat" / "cat_5.jpg").write_text("<html>")
    return root


def arguments(source, *flags, out=OUT):
    usual = ["--recipe", "volo", "--dtype", "uint8", "--batch-size", 4, "--on-error", "skip"]
    return [str(word) for word in ("preprocess-images", source, "-o", out, *usual, *flags)]


def start(words, before=""):
    code = f"from binfeed.cli.main import main\n{before}\nmain()"
    return subprocess.Popen([sys.executable, "-c", code, *words], stderr=subprocess.PIPE, text=True)


def wait_for_files(process, count):
    while len(list(OUT.glob("*.bin"))) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def batches(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.bin")}


def test_kills_and_other_worker_counts_give_the_bytes_of_an_undisturbed_run(run, source):
    run(*arguments(source, "--workers", 1, out="calm"))
    for workers, files in enumerate(sorted(random.Random(0).sample(range(1, 40), 3)), 1):
        with start(arguments(source, "--workers", workers)) as process:
            wait_for_files(process, files)
            process.kill()
    run(*arguments(source))
    assert batches(OUT) == batches(Path("calm"))
    assert open_batches(OUT).identity == open_batches("calm").identity
    assert list(open_batches(OUT).skipped) == ["cat/cat_5.jpg"]


def test_ctrl_c_exits_with_130_and_a_second_run_is_turned_away_meanwhile(run, source):
    with start(arguments(source, "--workers", 1)) as process:
        wait_for_files(process, 1)
        process.send_signal(signal.SIGSTOP)
        try:
            assert "another" in run(*arguments(source), ok=False).stderr.lower()
        finally:
            process.send_signal(signal.SIGINT)
            process.send_signal(signal.SIGCONT)
        message = process.stderr.read()
    assert (process.returncode, message.splitlines()[-1]) == (130, "Interrupted.")
    assert "Resuming" in run(*arguments(source)).stderr
    assert open_batches(OUT).sample_count == 239


def test_a_source_changed_between_runs_is_named_and_the_set_is_kept(run):
    root = class_folders(Path("val"), {"cat": 2, "dog": 2})
    run(*arguments(root))
    before = snapshot(OUT)
    save_picture(root / "dog" / "dog_1.jpg", seed=99)
    message = run(*arguments(root), ok=False).stderr
    assert "dog/dog_1.jpg" in message
    assert "--overwrite" in message
    assert snapshot(OUT) == before


def test_a_file_without_read_permission_is_named():
    root = class_folders(Path("val"), {"cat": 2, "dog": 2})
    (root / "dog" / "dog_0.jpg").chmod(0)
    Path().chmod(0o777)
    # Root reads anything. The other user may not be able to read Python itself, so a first run imports it.
    warm_up = f"main({arguments(root, out='warm')}, standalone_mode=False)"
    as_user = f"{warm_up}\nimport os\nos.setuid({NOBODY})" if os.getuid() == 0 else ""
    with start(arguments(root, "--on-error", "stop"), as_user) as process:
        message = process.stderr.read()
    assert process.returncode == 1
    assert "dog/dog_0.jpg  unreadable: Permission denied" in message


def test_a_huge_picture_is_refused_by_name_from_its_header(run):
    root = class_folders(Path("val"), {"cat": 1, "dog": 1})
    Image.new("1", (14_000, 14_000)).save(root / "dog" / "huge.png")
    with (root / "dog" / "huge.png").open("r+b") as file:
        file.truncate(100)
    message = run(*arguments(root, "--on-error", "stop"), ok=False).stderr
    assert "dog/huge.png  too large" in message
    assert "178,956,970 pixels" in message


def test_exif_handling_is_recorded(run):
    root = class_folders(Path("val"), {"cat": 1, "dog": 1})
    run(*arguments(root, "--exif", "apply"))
    assert open_batches(OUT).recipe["exif"] == "apply"
    assert "exif" in run(*arguments(root), ok=False).stderr


@pytest.mark.parametrize("name", ["\x1b[2Jwiped", "two\nlines", "[bold]\u202egpj", os.fsdecode(b"caf\xe9")])
def test_file_names_stay_text(run, name):
    root = class_folders(Path("val"), {"cat": 1, "dog": 1})
    shutil.copy(root / "cat" / "cat_0.jpg", root / "cat" / f"{name}.jpg")
    (root / "dog" / f"{name}.jpg").write_text("<html>")
    for output in (
        run(*arguments(root, "--on-error", "stop"), ok=False).output,
        run(*arguments(root)).output,
    ):
        [line] = [line for line in output.split("\n") if "dog/" in line]
        assert line.isprintable()
        assert ".jpg  not an image" in line
    assert f"cat/{name}.jpg" in open_batches(OUT).sources


def test_no_shared_memory_is_needed(source):
    without_shm = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o ro tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*without_shm, "true"], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    command = [sys.executable, "-c", "from binfeed.cli.main import main; main()"]
    subprocess.run(
        [*without_shm, *command, *arguments(source, "--batch-size", 32, "--workers", 4)], check=True
    )
    assert open_batches(OUT).sample_count == 239
