"""validate, with OpenMMLab configs."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from binfeed.recipes.openmmlab.config import load_config
from binfeed.verdict.run_folder import read_run
from tests.scripts import test_mmaction_models as video
from tests.scripts import test_mmpretrain_config as image
from tests.support.images import save_picture
from tests.support.openmmlab_models import save_as_a_runner_does, seeded_model
from tests.support.videos import keep_first_half, write_video

pytestmark = pytest.mark.integration

WORDS = ("--checkpoint", "epoch_3.pth", "--time-budget", 0, "--max-error", 0.001)


def test_an_mmpretrain_config_lists_its_images_under_src(run):
    options = [*image.LISTED, *image.SMALL]
    save_as_a_runner_does(seeded_model(load_config(image.RESNET, options), "mmpretrain"), "epoch_3.pth")
    for row in range(3):
        save_picture(Path(f"my data, 2/val/{row}.jpg"), seed=row)
    Path("my data, 2/val/3.jpg").write_text("<html>")
    Path("my data, 2/list.txt").write_text("".join(f"{row}.jpg {row}\n" for row in range(4)))
    command = ["validate", "my data, 2", "--model", image.RESNET, *WORDS, "--cfg-options", *options]
    assert "--labels would have no effect" in run(*command, "--labels", "x", ok=False).stderr
    assert "3.jpg" in run(*command, ok=False).output
    assert "\nPASS" in run(*command, "--on-error", "skip", "--backend", "torch").stdout
    assert read_run(Path("out/validate/reference")).labels.tolist() == [0, 1, 2]


@pytest.mark.skipif(not find_spec("mmaction"), reason="needs mmaction2")
def test_an_mmaction2_config_takes_src_and_labels_as_its_videos(run):
    video.trained(video.TSN, video.SMALL_TSN)
    files = [write_video(f"clips/{seed}.mp4", 20 + seed, seed=seed) for seed in range(3)]
    keep_first_half(files[2])
    Path("mine.txt").write_text("".join(f"{file.name} 1\n" for file in files))
    command = ["validate", "clips", "--labels", "mine.txt", "--model", video.TSN, *WORDS]
    command += ["--cfg-options", *video.SMALL_TSN]
    assert "2.mp4" in run(*command, ok=False).stderr
    assert "\nPASS" in run(*command, "--on-error", "skip").stdout
    deployed = read_run(Path("out/validate/deployed"))
    assert (deployed.run.backend, deployed.sources) == ("onnxruntime", ("0.mp4", "1.mp4"))
