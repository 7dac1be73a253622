import struct
from pathlib import Path

import av
import pytest

from binfeed.core.errors import BrokenSampleError
from binfeed.data.video.damage import FrameFolder, decode_every_frame, require_intact_video
from tests.support.videos import keep_first_half, write_frames, write_sound, write_video

FILES = [
    ("a.mp4", {}),
    ("a.mp4", {"movflags": "faststart"}),
    ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
    ("a.avi", {}),
    ("a.mkv", {}),
    ("a.webm", {}),
    ("a.webm", {"live": "1"}),
]


def fault(check, *arguments):
    with pytest.raises(BrokenSampleError) as caught:
        check(*arguments)
    return f"{caught.value.kind}: {caught.value}"


def notes(path):
    require_intact_video(path)
    return [surprise.kind for surprise in decode_every_frame(path)]


def overwrite_packet(path, number, change):
    with av.open(str(path)) as container:
        packet = bytes(list(container.demux(video=0))[number])
    path.write_bytes(path.read_bytes().replace(packet, change(packet)))
    return path


@pytest.mark.parametrize(("name", "mux"), FILES)
@pytest.mark.parametrize("sound_s", [0, 3])
def test_a_whole_file_is_sound_and_half_of_it_is_truncated(name, mux, sound_s):
    path = write_video(name, mux=mux, sound_s=sound_s)
    assert notes(path) == []
    assert fault(require_intact_video, keep_first_half(path)).startswith("truncated")


@pytest.mark.parametrize(("name", "mux"), FILES)
def test_an_unfinished_download_of_the_full_size_is_broken(name, mux):
    path = write_video(name, 60, mux=mux)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert fault(require_intact_video, path).startswith(("damaged", "truncated", "missing-frames", "wrong"))


@pytest.mark.parametrize(
    ("choices", "kinds"),
    [
        ({"cut": 10}, ["edit-list"]),
        ({"cut": 20}, ["edit-list"]),  # past a key frame, so that FFmpeg drops packets
        ({"rotation": 90}, ["rotation"]),
        ({"pixels": "yuv420p10le"}, ["high-bit-depth"]),
        ({"frames": 1}, []),
    ],
)
def test_what_is_legal_is_only_noted(choices, kinds):
    assert notes(write_video("a.mp4", **choices)) == kinds


def test_real_videos_are_sound(videos):
    assert {tuple(notes(path)) for path in videos.iterdir()} == {()}


def test_what_is_no_video():
    assert fault(require_intact_video, write_sound(Path("a.mp4"))) == "no-video: has no video stream"
    Path("a.mp4").write_text("<html><body>Gone</body></html>")
    assert fault(require_intact_video, Path("a.mp4")) == 'unreadable: not a video (begins "<html><body>")'
    picture = (write_frames("frames", 1) / "img_00001.jpg").rename("b.mp4")
    assert "not a video" in fault(require_intact_video, picture)
    Path("a.mp4").write_text("")
    assert fault(require_intact_video, Path("a.mp4")) == "truncated: empty"
    assert fault(require_intact_video, Path("gone.mp4")) == "missing: missing"


def test_a_name_like_a_protocol_is_a_file():
    assert notes(write_video("a.mp4").rename("take:1.mp4")) == []


def test_a_header_that_claims_too_many_frames():
    data = bytearray((path := write_video("a.avi")).read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 60)
    path.write_bytes(data)
    assert fault(require_intact_video, path) == "wrong-frame-count: claims 60 frames, and holds 30"


def test_damage_inside_a_picture_takes_a_decode_to_find():
    path = overwrite_packet(write_video("a.avi"), 12, lambda data: data[:200] + bytes(len(data) - 200))
    require_intact_video(path)
    assert fault(decode_every_frame, path).startswith("damaged")


def folder(count, modality="RGB", **more):
    template = "img_{:05}.jpg" if modality == "RGB" else "{}_{:05d}.jpg"
    info = {"frame_dir": "f", "start_index": 1, "filename_tmpl": template, "modality": modality}
    return FrameFolder.of({**info, "total_frames": count, **more})


@pytest.mark.parametrize(("modality", "name"), [("RGB", "img_00003.jpg"), ("Flow", "y_00003.jpg")])
def test_frames_are_held_against_their_entry(modality, name):
    write_frames("f", 6, modality=modality)
    folder(6, modality).require_all_frames()
    folder(3, modality, offset=2).require_all_frames()
    assert fault(folder(5, modality).require_all_frames).startswith("wrong-frame-count: listed with 5 frames")
    assert fault(folder(2**31 - 1, modality).require_all_frames).endswith("and more")
    assert "00007.jpg" in fault(folder(5, modality, offset=2).require_all_frames)

    keep_first_half(Path("f", name))
    folder(6, modality).require_whole([1, 2, 4])
    assert fault(folder(3, modality, offset=2).require_whole, [1]).startswith(f"truncated: {name}")
    assert fault(folder(6, modality).decode_every_frame).startswith(f"truncated: {name}")
    Path("f", name).unlink()
    assert fault(folder(6, modality).require_all_frames).endswith(f"lacks {name}")


def test_frames_of_two_sizes():
    write_frames("f", 3)
    write_frames("f", 1, (32, 32), start=2)
    assert "img_00002.jpg is 32 x 32" in fault(folder(3).decode_every_frame)
