from pathlib import Path

import numpy as np
import pytest

from binfeed import open_batches
from binfeed.recipes.recipe import ImageRecipe
from tests.support.images import class_folders
from tests.support.reference import timm_tensor


@pytest.fixture
def source(tmp_path):
    return class_folders(tmp_path / "val", {"cat": 4, "dog": 3})


def test_flags_change_the_recipe(run, source):
    flags = "--size 20x30 --crop 1 --crop-mode squash --interpolation bilinear --mean 0.1,0.2,0.3 --std 0.5"
    flags += " --channel-order BGR --layout NHWC --dtype float16 --batch-size 3"
    run("preprocess-images", source, "-o", "set", "--recipe", "resnet18", *flags.split())
    batch_set = open_batches("set")
    recipe = ImageRecipe(
        name="",
        size=(20, 30),
        crop=1,
        crop_mode="squash",
        interpolation="bilinear",
        mean=(0.1, 0.2, 0.3),
        std=(0.5,) * 3,
    )
    expected = [timm_tensor(source / name, recipe)[::-1].transpose(1, 2, 0) for name in batch_set.sources]
    assert np.array_equal(next(batch_set.read(7)).data, np.array(expected, np.float16))
    assert batch_set.labels.tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert (batch_set.recipe["channel_order"], batch_set.class_names) == ("bgr", ("cat", "dog"))


def test_a_scale_of_1_takes_a_mean_in_pixel_values(run, source):
    run("preprocess-images", source, "-o", "raw", "--size", 8, "--dtype", "uint8")
    run(
        "preprocess-images",
        source,
        "-o",
        "set",
        "--size",
        8,
        "--scale",
        1,
        "--mean",
        "100,110,120",
        "--std",
        1,
    )
    pixels = open_batches("raw")[0].data.astype(np.float32)
    assert np.array_equal(open_batches("set")[0].data, pixels - np.array([100, 110, 120])[:, None, None])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mean 123.68,116.78,103.94", "--scale 1"),
        ("--mean 1,2", "one number or 3"),
        ("--std 0", "above 0"),
        ("--std 1e-9 --dtype float16", "overflow float16"),
        ("--crop 87.5", "such as 0.875"),
        ("--crop nan", "such as 0.875"),
        ("--size 0", "from 1 to 4096"),
        ("--size big", "such as 224,224"),
        ("--recipe vit", "timm:NAME"),
        ("--batch-size 0", "--batch-size"),
    ],
)
def test_wrong_flags_are_usage_errors(run, source, flags, words):
    result = run("preprocess-images", source, "-o", "set", *flags.split(), ok=False)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr
    assert not Path("set").exists()


def test_the_default_recipe_is_named(run, source):
    assert "so resnet50 is used" in run("preprocess-images", source, "-o", "set").stderr


@pytest.mark.parametrize(
    ("classes", "model"),
    [(("cat", "dog"), "MODEL.onnx"), (("n01440764", "n02102040"), "resnet50.a1_in1k")],
)
def test_an_imagenet_model_is_suggested_only_for_its_classes(run, classes, model):
    folder = class_folders(Path("val"), dict.fromkeys(classes, 1))
    for command in (["preprocess-images", folder, "-o", "set"], ["rebatch", "set", "-o", "two"]):
        assert run(*command, "--batch-size", 2).stdout.endswith(f" --model {model}\n")


def test_the_path_and_the_workers_do_not_change_the_set(run, source):
    run("preprocess-images", source, "-o", "a", "--batch-size", 2, "--tuned", "--workers", 3)
    run("preprocess-images", source, "-o", "b", "--batch-size", 2, "--plain", "--workers", 1)
    assert open_batches("a").identity == open_batches("b").identity


def test_another_batch_size_is_refused_until_overwrite(run, source):
    run("preprocess-images", source, "-o", "set", "--batch-size", 2)
    assert "--overwrite" in run("preprocess-images", source, "-o", "set", "--batch-size", 4, ok=False).stderr
    run("preprocess-images", source, "-o", "set", "--batch-size", 4, "--overwrite")
    assert sorted(path.name for path in Path("set").glob("*.bin")) == ["test_0.bin", "test_1.bin"]


def test_broken_images_are_all_named_or_left_out(run, source):
    cut = source / "cat" / "cat_1.jpg"
    cut.write_bytes(cut.read_bytes()[:900])
    (source / "dog" / "dog_2.jpg").write_text("<html>")
    command = ["preprocess-images", source, "-o", "set", "--recipe", "volo", "--batch-size", 2]
    assert run(*command, ok=False).stderr.splitlines() == [
        "Error: 2 of 7 images cannot be read:",
        "  cat/cat_1.jpg  truncated after 900 bytes",
        '  dog/dog_2.jpg  not an image (begins "<html>")',
        "Fix them, or pass --on-error skip to leave them out.",
    ]
    assert "1 padded, 2 skipped" in run(*command, "--on-error", "skip").stdout
    batch_set = open_batches("set")
    assert (batch_set.labels.tolist(), set(batch_set.skipped)) == (
        [0, 0, 0, 1, 1],
        {"cat/cat_1.jpg", "dog/dog_2.jpg"},
    )


@pytest.mark.parametrize(
    ("flags", "name", "model"),
    [
        ("--dtype uint8 --size 224", "resnet50", "resnet50.a1_in1k"),
        ("--recipe mlperf-resnet50 --mean 0.5", "custom", None),
        ("--mean 0.5 --layout nhwc", "custom", None),
        ("--recipe volo --size 8 --resize-library opencv", "custom", "volo_d1_224.sail_in1k"),
    ],
)
def test_a_set_is_named_after_a_model_only_while_it_has_its_steps(run, flags, name, model):
    source = class_folders(Path("val"), {"n01440764": 1})
    said = run("preprocess-images", source, "-o", "set", *flags.split()).stdout
    assert said.endswith(f"--model {'MODEL.onnx' if name == 'custom' else model}\n")
    recipe = ImageRecipe.from_json(open_batches("set").recipe)
    assert (recipe.name, recipe.model) == (name, model)
    run("preprocess-images", source, "-o", "again", "--recipe", recipe.name, *recipe.change_flags)
    assert open_batches("again").identity == open_batches("set").identity


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--layout nhwc", "bench set --model MODEL.onnx"),
        ("--dtype float16", "bench set --model MODEL.onnx"),
        ("--quantize 0.02,0", "bench set --model MODEL.onnx"),
        ("--format ck", "bench-ck --data set --model resnet50.a1_in1k"),
    ],
)
def test_a_model_is_advised_only_if_it_takes_the_tensors(run, flags, advice):
    source = class_folders(Path("val"), {"n01440764": 1})
    assert run("preprocess-images", source, "-o", "set", *flags.split()).stdout.endswith(f" {advice}\n")


def test_an_exclusion_of_nothing_is_a_doubt_that_the_set_and_its_copies_keep(run, source):
    Path("broken.log").write_text("cat/typo.jpg\n")
    command = ["preprocess-images", source, "-o", "set", "--size", 8, "--exclude", "broken.log"]
    assert "cat/typo.jpg" in run(*command, ok=False).stderr
    for words in (
        [*command, "--accept", "other-exclusions"],
        ["rebatch", "set", "-o", "pairs", "--batch-size", 2],
        ["import-batches", "pairs", "--like", "set", "-o", "imported"],
        ["inspect-batches", "imported"],
    ):
        assert "Accepted other-exclusions: What --exclude meant" in run(*words).stdout


def test_another_split_s_broken_files_are_no_doubt(run, source):
    Path("train").mkdir()
    Path("train/empty.jpg").touch()
    Path("broken.log").write_text("train/empty.jpg\n")
    run("preprocess-images", source, "-o", "set", "--size", 8, "--exclude", "broken.log")
    assert not open_batches("set").caveats


def test_a_list_that_is_read_is_not_written_over(run, source):
    command = ["preprocess-images", source, "-o", "ck", "--size", 8, "--format", "ck", "--overwrite"]
    run(*command)
    assert "is an input" in run(*command, "--class-map", "ck/synset_words.txt", ok=False).stderr
