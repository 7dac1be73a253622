from pathlib import Path

import pytest
from PIL import Image
from timm.data import ImageNetInfo

from binfeed.commands.sample_data import SUBJECTS
from tests.support.labels import list_images


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def sample(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample photos")
    assert "48 sample photos" in run("sample-data", "-o", folder).stdout
    return folder


def test_the_photos_are_distinct_jpegs_that_are_listed_as_a_demonstration(sample, capsys):
    dataset = list_images(sample)
    assert (dataset.demo, dataset.ignored) == (True, {})
    assert len({(sample / record.source).read_bytes() for record in dataset.records}) == 48
    for record in dataset.records:
        with Image.open(sample / record.source) as photo:
            assert photo.format == "JPEG"
    said = capsys.readouterr().err
    assert "only a demonstration" in said
    assert "model-labelled" in said


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)
def test_each_subject_has_its_true_wordnet_id_and_its_credit(sample, subject):
    assert subject.name.replace("_", " ") in ImageNetInfo().label_name_to_description(subject.wnid)
    assert f"{subject.photo}, {subject.credit}" in (sample / ".binfeed-demo.txt").read_text()


def test_a_repeat_restores_what_is_missing_and_touches_nothing_else(run, sample):
    folder = Path("again")
    run("sample-data", "-o", folder)
    lost, *kept = list_images(folder).records
    (folder / lost.source).unlink()
    run("sample-data", "-o", folder)
    assert list_images(folder).records[1:] == kept
    assert contents(folder) == contents(sample)


def test_a_folder_of_other_files_is_left_alone(run, tmp_path):
    (tmp_path / "mine.jpg").write_bytes(b"mine")
    assert (
        "mine.jpg exists, and is not binfeed's sample data"
        in run("sample-data", "-o", tmp_path, ok=False).stderr
    )
    assert contents(tmp_path) == {Path("mine.jpg"): b"mine"}
