"""Every distinct test pipeline that mmaction2 1.x ships, against mmaction2 itself. Takes minutes."""

import pytest

from binfeed.recipes.openmmlab.config import load_config
from binfeed.recipes.openmmlab.video_config import video_config
from tests.support.mmaction import binfeed_answers, data_for, distinct_pipelines, mmaction_answers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.mark.parametrize("paths", distinct_pipelines(), ids=lambda paths: paths[0].stem)
def test_same_bytes_as_mmaction2(paths, videos, folder):
    loaded = load_config(str(paths[0]))
    ann_file, root = data_for(video_config(loaded).parts[0], sorted(videos.iterdir()), folder)
    found = binfeed_answers(video_config(loaded, ann_file=ann_file, data_root=root))
    assert found["tuned"] == found["reference"]
    # On a busy machine mmaction2 may disagree with itself: see recipes/video/last_frames.py.
    assert found["reference"] in (mmaction_answers(loaded, ann_file, root) for _ in range(5))
