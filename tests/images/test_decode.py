import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from binfeed.core.errors import BrokenSampleError
from binfeed.data.images import jpeg
from binfeed.data.images.decode import decode, decoded_size
from tests.support.images import encoded, picture

PHOTO = encoded(picture(320, 240), quality=90)
PROGRESSIVE = encoded(picture(320, 240), quality=90, progressive=True)
CMYK = encoded(picture(320, 240).convert("CMYK"), quality=90)
PNG = encoded(picture(), "PNG")


@pytest.fixture(params=["tuned", "plain"])
def decoded(request):
    def allocate(height, width, colours):
        return np.empty((height, width, colours), np.uint8)

    return lambda data: decode(data, "ignore", allocate if request.param == "tuned" else None)


def zeroed(data, start, count=4096):
    return data[:start] + bytes(count) + data[start + count :]


def with_junk_between_segments(data):
    return data.replace(b"\xff\xdb", b"\x00junk\xff\xdb", 1)


def with_jfif_version_9(data):
    return data.replace(b"JFIF\x00\x01", b"JFIF\x00\x09", 1)


def with_zero_scan_parameters(data):
    end = data.index(b"\xff\xda") + 14
    return data[: end - 3] + bytes(3) + data[end:]


def with_thumbnail(data):
    body = b"Exif\x00\x00" + encoded(picture(8, 8))
    return data[:2] + b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body + data[2:]


def jpeg_claiming(width, height):
    start = PHOTO.index(b"\xff\xc0") + 5
    return PHOTO[:start] + struct.pack(">HH", height, width) + PHOTO[start + 4 :]


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


HEADER_QUIRKS = [with_junk_between_segments, with_jfif_version_9, with_zero_scan_parameters]
HARMLESS = {
    **{quirk.__name__: quirk(PHOTO) for quirk in HEADER_QUIRKS},
    "zeros before the end": PHOTO[:-2] + bytes(300) + PHOTO[-2:],
    "a pattern before the end": PHOTO[:-2] + b"\xaa" * 40 + PHOTO[-2:],
    "text before the end": PHOTO[:-2] + b"written by a camera, model 7" + PHOTO[-2:],
    "fill bytes before the end": PHOTO[:-2] + b"\xff" * 20 + PHOTO[-2:],
    "a video after the end": PHOTO + random.Random(0).randbytes(5000),
    "a thumbnail and padding": with_thumbnail(PHOTO[:-2] + bytes(30) + PHOTO[-2:]),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_warning_is_not_damage(decoded, name):
    assert np.array_equal(decoded(HARMLESS[name]), Image.open(io.BytesIO(PHOTO)))


def test_a_jpeg_without_its_end_marker_goes_as_pillow_decides(decoded):
    try:
        expected = np.asarray(Image.open(io.BytesIO(PHOTO[:-2])))
    except OSError:
        with pytest.raises(BrokenSampleError, match="truncated"):
            decoded(PHOTO[:-2])
    else:
        assert np.array_equal(decoded(PHOTO[:-2]), expected)


def test_metadata_that_pillow_rejects_does_not_break_either_path(decoded):
    data = PHOTO[:2] + b"\xff\xee\x00\x07Adobe" + PHOTO[2:]
    with pytest.raises(OSError, match="cannot identify"):
        Image.open(io.BytesIO(data))
    assert np.array_equal(decoded(data), Image.open(io.BytesIO(PHOTO)))


BROKEN = {
    "empty": (b"", "truncated", "empty"),
    "a web page": (b"<html>\n<body>404", "unreadable", 'not an image (begins "<html>")'),
    "control characters": (b"\x1b[2J\x00", "unreadable", r'begins "\x1b[2J\x00"'),
    "PostScript": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "unreadable", "not an image"),
    "HEIC": (b"\0\0\0\x18ftypheic" + bytes(99), "unreadable", "HEIC"),
    "half a JPEG": (PHOTO[:4096], "truncated", "truncated after 4,096 bytes"),
    "half a header": (PHOTO[:100], "truncated", "truncated after 100 bytes"),
    "half a JPEG with a thumbnail": (with_thumbnail(PHOTO)[:4096], "truncated", "4,096"),
    "half a progressive JPEG": (PROGRESSIVE[:9000], "truncated", "9,000"),
    "whole scans missing": (PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xc4")], "truncated", "truncated"),
    "half a JPEG, then an end marker": (PHOTO[:9000] + b"\xff\xd9", "damaged", "premature end"),
    "half a JPEG, then zeros": (PHOTO[:9000].ljust(len(PHOTO), b"\0"), "truncated", "truncated"),
    "zeros inside": (zeroed(PHOTO, 9000), "damaged", "damaged inside"),
    "zeros up to the end": (zeroed(PHOTO, len(PHOTO) - 4098), "damaged", "damaged inside"),
    "zeros inside a progressive JPEG": (zeroed(PROGRESSIVE, 9000), "damaged", "damaged inside"),
    "zeros inside a CMYK JPEG": (zeroed(CMYK, 9000), "damaged", "damaged inside"),
    **{f"zeros behind {q.__name__}": (q(zeroed(PHOTO, 9000)), "damaged", "inside") for q in HEADER_QUIRKS},
    "half a PNG": (PNG[:3000], "truncated", "3,000"),
    "a PNG with a wrong checksum": (PNG[:-16] + b"\0\0\0\0" + PNG[-12:], "damaged", "checksum"),
    "half a BMP": (encoded(picture(), "BMP")[:3000], "truncated", "3,000"),
    "a huge JPEG": (jpeg_claiming(60000, 60000), "too-large", "60,000 x 60,000"),
    "a huge PNG": (png_claiming(100000, 100000), "too-large", "178,956,970 pixels"),
    "a very long PNG": (png_claiming(1, 70000), "too-large", "1 x 70,000"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_get_a_reason(decoded, name):
    data, kind, words = BROKEN[name]
    with pytest.raises(BrokenSampleError) as caught:
        decoded(data)
    assert (caught.value.kind, words in caught.value.reason) == (kind, True), caught.value.reason


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_both_paths_agree_on_mutated_files(format):
    rng = random.Random(0)
    whole = encoded(picture(40, 30), format)

    def outcome(data, allocate):
        try:
            return decode(data, "ignore", allocate).tobytes()
        except BrokenSampleError as error:
            return error.kind

    for _ in range(200):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        tuned = outcome(bytes(data), lambda *shape: np.empty(shape, np.uint8))
        assert tuned == outcome(bytes(data), None)


def test_real_photos_pass_and_nearly_all_fail_with_4_kb_zeroed(photos):
    caught = total = 0
    for path in sorted(photos.glob("*/*")):
        data = path.read_bytes()
        jpeg.require_intact(data)
        assert jpeg.clean_size(data)
        if len(data) > 10_000:
            total += 1
            try:
                jpeg.require_intact(zeroed(data, len(data) // 2))
            except BrokenSampleError:
                caught += 1
    assert caught >= 0.95 * total > 0


@pytest.mark.parametrize("exif", ["ignore", "apply"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_quick_check_accepts_exactly_what_decoding_does(exif):
    def outcome(function, data):
        try:
            return function(data)
        except BrokenSampleError as error:
            return error.kind, error.reason

    turned = Image.Exif()
    turned[0x0112] = 6
    files = [*HARMLESS.values(), *(data for data, _, _ in BROKEN.values()), CMYK, PNG, PHOTO[:-2]]
    rng = random.Random(0)
    for options in ({}, {"progressive": True}, {"subsampling": 0}, {"exif": turned}):
        whole = encoded(picture(40, 30), optimize=True, **options)
        files += [whole[:at] + rng.randbytes(1) + whole[at + 1 :] for at in range(0, len(whole), 2)]
    for data in files:
        full = outcome(lambda data: decode(data, exif).shape[:2], data)
        assert outcome(lambda data: decoded_size(data, exif), data) == full
