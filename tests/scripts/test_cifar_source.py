import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from binfeed import open_batches
from binfeed.recipes.catalog import find_recipe
from tests.support import cifar
from tests.support.models import classifier_logits, write_classifier
from tests.support.reference import timm_tensor

TEN, HUNDRED = cifar.cifar10_files(), cifar.cifar100_files()
MANUAL = Path(__file__).parents[2] / "docs" / "images.md"


@pytest.fixture
def ten():
    return cifar.write_pickles(Path("cifar-10-batches-py"), TEN)


def preprocess(run, source, *flags, out="set"):
    """The summary, the set, and the bytes of its only file."""
    result = run("preprocess-images", source, "-o", out, "--batch-size", 500, "--tail", "short", *flags)
    return result.stdout, open_batches(out), Path(out, "test_0.bin").read_bytes()


def write_pngs():
    Path("pngs").mkdir()
    for row, image in enumerate(TEN["test_batch"]["data"]):
        Image.fromarray(image.reshape(3, 32, 32).transpose(1, 2, 0)).save(path := Path(f"pngs/{row}.png"))
        yield path


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    ("name", "files", "mean", "std"),
    [
        ("CIFAR10", TEN, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
        ("CIFAR100", HUNDRED, (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    ],
)
def test_the_bytes_are_torchvisions(run, monkeypatch, name, files, mean, std, train):
    from torchvision import datasets, transforms

    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)  # the official files' MD5 sums
    kind = getattr(datasets, name)
    folder = cifar.write_pickles(Path(kind.base_folder), files)
    theirs = kind(".", train, transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, std)]))
    flags = ["--split", "train", "--recipe", name.lower()] if train else []
    summary, batch_set, data = preprocess(run, folder, *flags)
    assert data == b"".join(tensor.numpy().tobytes() for tensor, _ in theirs)
    assert (list(batch_set.labels), list(batch_set.class_names)) == (theirs.targets, theirs.classes)
    assert f"{'train' if train else 'test'} images ->" in summary


@pytest.mark.parametrize("path", ["--tuned", "--plain"])
def test_any_recipe_gives_timms_bytes(run, ten, path):
    expected = b"".join(timm_tensor(png, find_recipe("volo")).tobytes() for png in write_pngs())
    assert preprocess(run, ten, "--recipe", "volo", path)[2] == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--recipe mlperf-resnet50",
        "--recipe ck-mobilenet --size 32 --crop 1",
        "--recipe cifar10 --layout nhwc --channel-order bgr --dtype float16",
        "--recipe cifar10 --size 40,36 --crop 1.2 --crop-mode border",
    ],
)
def test_the_bytes_are_those_of_the_same_images_as_files(run, ten, flags):
    list(write_pngs())
    assert preprocess(run, ten, *flags.split())[2] == preprocess(run, "pngs", *flags.split(), out="files")[2]


def test_a_sets_identity_is_the_same_from_every_form(run, ten):
    archive = cifar.pack(cifar.write_binary(Path("binary"), TEN), Path("binary.tar.gz"))
    first, second = preprocess(run, ten)[1], preprocess(run, archive, out="other")[1]
    assert (first.identity, first.sources) == (second.identity, second.sources)
    assert "already up to date" in preprocess(run, ten)[0]


def test_flags_that_would_do_nothing_are_refused(run, ten):
    list(write_pngs())
    for command in (["preprocess-images", "-o", "set"], ["verify-dataset"]):
        assert "--split" in run(*command, "pngs", "--split", "test", ok=False).stderr
        assert "--label-offset" in run(*command, ten, "--label-offset", 1, ok=False).stderr


def test_verify_names_every_bad_file_and_checks_the_rest(run, ten):
    assert "Checked 180 images" in run("verify-dataset", cifar.pack(ten, Path("a.tar.gz"))).stdout
    (ten / "data_batch_2").write_bytes((ten / "data_batch_2").read_bytes()[:999])
    (ten / "data_batch_4").unlink()
    report = json.loads(run("verify-dataset", ten, "--json", ok=False).stdout)
    assert report["checked"] == {"image": 120}
    found = [(each["source"], each["kind"]) for each in report["broken"]]
    assert found == [("data_batch_2", "truncated"), ("data_batch_4", "missing")]
    run("verify-dataset", ten, "--split", "test")


def test_what_verify_finds_can_be_excluded(run):
    batch = {"data": TEN["test_batch"]["data"][[0, 1, 0, 2]], "labels": [3, 4, 5, 6]}
    folder = cifar.write_pickles(Path("twins"), {"test_batch": batch})
    for index, source in enumerate((folder, cifar.pack(folder, Path("a.tar.gz")))):
        assert "2 conflicting-labels" in run("verify-dataset", source, ok=False).stdout
        batch_set = preprocess(run, source, "--exclude", "brokenfiles.log", out=f"set{index}")[1]
        assert list(batch_set.sources) == ["test_batch#1", "test_batch#3"]


def test_bench_takes_the_test_split_of_a_folder(run, ten):
    model = write_classifier(Path("model.onnx"), sample_shape=(3, 32, 32), recipe=find_recipe("cifar10"))
    result = run("bench", ten, "--model", model, "-o", "run", "--time-budget", 0.05)
    assert "The test split of CIFAR-10 is used" in result.stderr
    assert json.loads(Path("run/report.json").read_text())["results"][0]["samples"] == 30


def test_the_manuals_example(run):
    files = cifar.cifar10_files(rows=200)
    cifar.pack(cifar.write_pickles(Path("cifar-10-batches-py"), files), Path("cifar-10-python.tar.gz"))
    write_classifier(Path("model.onnx"), sample_shape=(3, 32, 32))
    commands = [
        shlex.split(line)[1:]
        for line in re.findall("(?s)```sh\n(binfeed subset-cifar.*?)```", MANUAL.read_text())[0].splitlines()
    ]
    assert [each[0] for each in commands] == ["subset-cifar", "preprocess-images", "inspect-batches", "bench"]
    printed = [run(*each).stdout for each in commands[:3]]
    run(*commands[3], "--time-budget", 0.05)
    assert "200 CIFAR-10 test images -> 4 x float32[50,3,32,32]" in printed[1]
    assert "airplane" in printed[2]
    assert Path("out/small.png").exists()

    images, labels = cifar.split_of(files, "test")
    recipe = find_recipe("cifar10")
    mean, std = (np.array(values)[:, None] for values in (recipe.mean, recipe.std))
    predicted = classifier_logits((images.reshape(-1, 3, 1024) / 255 - mean) / std).argmax(1)
    result = json.loads(Path("out/runs/small/report.json").read_text())["results"][0]
    assert (result["samples"], result["top1"]) == (200, pytest.approx((predicted == labels).mean()))
