"""Small videos and folders of frames. Every frame differs from the others, and none is symmetric."""

from pathlib import Path

import av
import numpy as np
from PIL import Image

_CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".avi": "mpeg4", ".webm": "libvpx"}


def picture(number, size=(64, 48), seed=0):
    """uint8 [height, width, 3], for a `size` of (width, height): a texture that drifts with `number`."""
    width, height = size
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    texture = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    return np.roll(texture, (number, 2 * number), (0, 1)) + np.uint8(number % 256)


def write_video(
    path,
    frames=30,
    size=(64, 48),
    codec=None,
    *,
    seed=0,
    pixels="yuv420p",
    rotation=0,
    cut=0,
    sound_s=0,
    mux=None,
):
    """`cut` hides that many first frames behind an MP4's edit list. `mux` are the container's options."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=mux or {}) as container:
        stream = container.add_stream(codec or _CODECS[path.suffix], rate=25)
        stream.width, stream.height, stream.pix_fmt = *size, pixels
        stream.codec_context.gop_size = 12
        stream.codec_context.thread_count = 1
        if rotation:
            stream.set_display_rotation(rotation)
        sound = _sound_packets(container, sound_s) if sound_s else []
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(picture(number, size, seed), format="rgb24")
            frame.pts = number - cut
            container.mux(stream.encode(frame))
        container.mux([*stream.encode(), *sound])
    return path


def write_sound(path, seconds=1):
    """A container with no video stream."""
    with av.open(str(path), "w") as container:
        container.mux(_sound_packets(container, seconds))
    return path


def _sound_packets(container, seconds):
    stream = container.add_stream("libopus" if "webm" in container.format.name else "aac", rate=48000)
    stream.layout = "mono"
    wave = np.sin(np.arange(int(48000 * seconds), dtype=np.float32) / 20)[None]
    frame = av.AudioFrame.from_ndarray(wave, format="fltp", layout="mono")
    frame.sample_rate, frame.pts = 48000, 0
    return [*stream.encode(frame), *stream.encode()]


def write_frames(folder, frames=30, size=(64, 48), *, modality="RGB", template=None, start=1, seed=0):
    """`img_00001.jpg` and on, or for "Flow" the grey `x_00001.jpg` and `y_00001.jpg`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(frames):
        pixels = picture(number, size, seed)
        if modality == "RGB":
            Image.fromarray(pixels).save(folder / (template or "img_{:05}.jpg").format(start + number))
        else:
            for plane, axis in enumerate("xy"):
                name = (template or "{}_{:05d}.jpg").format(axis, start + number)
                Image.fromarray(pixels[..., plane]).save(folder / name)
    return folder


def keep_first_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path
