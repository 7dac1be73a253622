import pytest

from tests.support.scenes import coco_scenes, make_scenes


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return make_scenes(tmp_path_factory.mktemp("scenes"), 100)


@pytest.fixture(scope="session")
def of_coco(tmp_path_factory):
    return coco_scenes(tmp_path_factory.mktemp("coco"), 40)
