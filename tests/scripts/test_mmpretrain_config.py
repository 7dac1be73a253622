"""preprocess-images --config, and on through export-model and bench."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import DefaultScope
from mmengine.dataset import default_collate
from PIL import Image
from scipy.special import softmax

from binfeed import open_batches
from binfeed.recipes.openmmlab.config import load_config
from binfeed.verdict.run_folder import read_run
from tests.support.openmmlab_models import loader_batches, save_as_a_runner_does, seeded_model
from tests.support.runs import figure_of
from tests.support.videos import keep_first_half, picture

RESNET = "resnet18_8xb32_in1k"
DATASET = "val_dataloader.dataset"
LISTED = [f"{DATASET}.split=", f"{DATASET}.ann_file=list.txt", f"{DATASET}.data_prefix=val"]
SMALL = [f"{DATASET}.pipeline.1.scale=40", f"{DATASET}.pipeline.2.crop_size=32"]


def write_list(names):
    Path("data/imagenet/list.txt").write_text("".join(f"{name} {row}\n" for row, name in enumerate(names)))


@pytest.fixture
def images():
    folder = Path("data/imagenet/val")
    folder.mkdir(parents=True)
    names = [f"{number}.jpg" for number in (3, 1, 2, 0)]
    for seed, name in enumerate(names):
        Image.fromarray(picture(0, (60 + 9 * seed, 70), seed)).save(folder / name)
    write_list(names)
    return folder


def preprocess(run, *words, config=RESNET, options=SMALL, ok=True):
    command = ["preprocess-images", "--config", config, "--cfg-options", *LISTED, *options]
    return run(*command, "-o", "set", "--batch-size", 3, *words, ok=ok)


@pytest.mark.parametrize(
    "name",
    [
        RESNET,  # cv2, bilinear
        "swin-tiny_16xb64_in1k",  # pillow, bicubic
        "efficientnet-b0_8xb32_in1k",  # its own crop
        "vit-base-p16_64xb64_in1k-384px",  # another mean, and 384
        "swin-base_16xb64_in1k-384px",  # squashed
    ],
)
def test_the_bytes_are_mmpretrain_s(run, photos, images, name):
    from mmpretrain.registry import MODELS

    files = sorted(photos.glob("*/*"))[::8]
    for file in files:
        shutil.copy(file, images)
    turned = Image.Exif()
    turned[274] = 6
    with Image.open(files[0]) as photo:
        photo.save(images / "turned.jpg", exif=turned)
        photo.convert("L").save(images / "grey.png")
        photo.convert("CMYK").save(images / "cmyk.jpg")
    names = [*(file.name for file in files), "turned.jpg", "grey.png", "cmyk.jpg"]
    write_list(names)
    preprocess(run, config=name, options=[])
    config = load_config(name, LISTED)
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        preprocessor = MODELS.build({"type": "ClsDataPreprocessor", **config.data_preprocessor})
    inputs = [batch["inputs"][0] for batch in loader_batches(config.val_dataloader.dataset, "mmpretrain")]
    expected = preprocessor({"inputs": default_collate(inputs)})["inputs"].numpy()
    [made] = open_batches("set").read(len(names))
    assert (made.sources, made.labels.tolist()) == (tuple(names), list(range(len(names))))
    assert made.data.shape == expected.shape
    assert made.data.tobytes() == expected.tobytes()


def test_a_picture_that_comes_out_blank_is_broken_unless_accepted(run, images):
    Image.fromarray(picture(0, (60, 70), 0)[..., 0].astype("u2")).save(images / "dark.png")
    write_list(["0.jpg", "dark.png"])
    assert "--accept blank-pictures" in preprocess(run, ok=False).stderr
    preprocess(run, "--on-error", "skip", "--overwrite")
    assert list(open_batches("set").skipped) == ["dark.png"]
    preprocess(run, "--accept", "blank-pictures", "--overwrite")
    assert [caveat.name for caveat in open_batches("set").caveats] == ["blank-pictures"]


def test_damage_is_refused_skipped_or_excluded(run, images):
    keep_first_half(images / "1.jpg")
    assert "truncated" in preprocess(run, ok=False).stderr
    (images / "2.jpg").unlink()
    assert "no such file" in preprocess(run, ok=False).stderr
    Path("broken.txt").write_text(f"{images}/1.jpg\n2.jpg\n")
    for flags in (["--on-error", "skip"], ["--exclude", "broken.txt"]):
        assert "2 skipped" in preprocess(run, "--overwrite", *flags).stdout
        made = open_batches("set")
        assert (made.sources, made.labels.tolist()) == (("3.jpg", "0.jpg"), [0, 3])


def test_src_replaces_the_data_root(run, images):
    Path("data/imagenet").rename("my data")
    assert "4 images" in preprocess(run, "my data").stdout
    assert "already up to date" in preprocess(run, "my data").stdout


@pytest.mark.parametrize(
    "flags", [["--recipe", "volo"], ["--mean", "0.5"], ["--labels", "x"], ["--plain"], ["--format", "ck"]]
)
def test_flags_that_the_config_would_override_are_refused(run, flags):
    result = preprocess(run, *flags, ok=False)
    assert result.exit_code == 2
    assert flags[0] in result.stderr
    assert ("would have no effect" if "--labels" in flags else "does not go with --config") in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([f"{DATASET}.pipeline.2.type=RandomCrop"], "each run would give other bytes"),
        ([f"{DATASET}.pipeline.2.crop_size=300"], "depends on the picture"),
        ([f"{DATASET}.pipeline.2.type=Nothing"], "cannot build the validation pipeline"),
    ],
)
def test_pipelines_that_cannot_make_a_set(run, options, message):
    assert message in preprocess(run, options=options, ok=False).stderr


@pytest.mark.integration
def test_from_images_to_mmpretrain_s_own_predictions(run, images):
    options = [*SMALL, "model.backbone.stem_channels=8", "model.backbone.base_channels=8"]
    options.append("model.head.in_channels=64")
    config = load_config(RESNET, [*LISTED, *options])
    model = seeded_model(config, "mmpretrain")
    with torch.inference_mode():
        batches = loader_batches(config.val_dataloader.dataset, "mmpretrain")
        expected = [model.test_step(batch)[0].pred_score.numpy() for batch in batches]
    weights = save_as_a_runner_does(model, "epoch_3.pth")
    run("export-model", RESNET, "--cfg-options", *options, "--checkpoint", weights, "-o", "m.onnx")
    bench = ["bench", "set", "--model", "m.onnx", "-o", "run", "--time-budget", 0]
    preprocess(run)
    run(*bench)
    stored = read_run(Path("run"))
    np.testing.assert_allclose(softmax(stored.outputs[3], 1), expected, rtol=1e-4)
    assert stored.run.notes == []
    assert figure_of(stored.run.results[0], "mean_class_accuracy") is not None

    preprocess(run, "--overwrite", options=[*SMALL, f"{DATASET}.pipeline.1.backend=pillow"])
    assert "in ResizeEdge, which may move the accuracy" in run(*bench).stderr
    preprocess(run, "--overwrite", options=[*SMALL, "data_preprocessor.to_rgb=False"])
    assert "the set has BGR, and the model expects RGB" in run(*bench, ok=False).stderr
    by_recipe = ["preprocess-images", images, "-o", "set", "--overwrite", "--size", 32]
    run(*by_recipe)
    assert "cropping are not compared" in run(*bench).stderr
    run(*by_recipe, "--mean", 0.5)
    assert "normalisation: the set has mean 127.5" in run(*bench, ok=False).stderr
