import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from binfeed.data.images.checker import ImageChecker
from binfeed.data.labels.tree import walk_images
from binfeed.data.sources.checking import check_chunk
from tests.support.images import encoded, picture

TURNED = Image.Exif()
TURNED[0x0112] = 6
DEEP = Image.fromarray(np.full((40, 40), 999, np.uint16))
RAMP = np.tile(np.linspace(0.1, 0.9, 40), (40, 1))
PHOTO = encoded(picture())

NOTES = {
    "plain.JPEG": (PHOTO, []),
    "plain.png": (encoded(picture(), "PNG"), []),
    "plain.tif": (encoded(picture(), "TIFF"), []),
    "bilevel.tif": (encoded(picture().convert("1"), "TIFF"), []),
    "phone.jpg": (encoded(picture(), "MPO", save_all=True, append_images=[picture()]), []),
    "digit.png": (encoded(picture(28, 28), "PNG"), []),
    "print.jpg": (encoded(picture().convert("CMYK")), ["cmyk"]),
    "png.JPEG": (encoded(picture(), "PNG"), ["misnamed"]),
    "turned.jpg": (encoded(picture(), exif=TURNED), ["exif-rotation"]),
    "turned.png": (encoded(picture(), "PNG", exif=TURNED), ["exif-rotation"]),
    "deep.png": (encoded(DEEP, "PNG"), ["16-bit"]),
    "deep.tif": (encoded(DEEP, "TIFF"), ["16-bit"]),
    "float.tif": (encoded(Image.fromarray(RAMP.astype("f4")), "TIFF"), ["16-bit"]),
    "profile.png": (encoded(picture(), "PNG", icc_profile=bytes(1_500_000)), ["odd-metadata"]),
    "plain.jfif": (PHOTO, []),
    "thin.jpg": (encoded(picture(500, 1), "PNG"), ["misnamed", "tiny"]),
    "adobe.jpg": (PHOTO[:2] + b"\xff\xee\x00\x07Adobe" + PHOTO[2:], ["odd-metadata"]),
}


@pytest.mark.parametrize("name", NOTES)
def test_what_is_legal_but_surprising_is_noted(name):
    data, kinds = NOTES[name]
    Path(name).write_bytes(data)
    [record] = walk_images(Path()).files
    assert [surprise.kind for surprise in ImageChecker(Path()).check(record).notices] == kinds


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pngsuite_is_sound_and_its_16_bit_files_are_noted(pngsuite):
    records = walk_images(pngsuite).files
    found = check_chunk(ImageChecker(pngsuite), records)
    deep = {record.source for record in records if record.source.endswith("16.png")}
    assert not found.broken
    assert {note.source for note in found.notes if note.kind == "16-bit"} == deep != set()


def test_a_unit_of_work_survives_pickling():
    Path("a.jpg").write_bytes(NOTES["print.jpg"][0])
    Path("b.jpg").touch()
    unit = (ImageChecker(Path()), walk_images(Path()).files)
    found = pickle.loads(pickle.dumps(check_chunk(*pickle.loads(pickle.dumps(unit)))))
    assert [(each.source, each.kind) for each in found.notes + found.broken] == [
        ("a.jpg", "cmyk"),
        ("b.jpg", "truncated"),
    ]
