"""The double's engine files: a header, a JSON description, and the ONNX model that does the work."""

import json
import struct

MAGIC = b"ftrt"  # as real engines begin
VERSIONS = {10: "10.16.1.11", 11: "11.4.0.106"}

_HEADER = struct.Struct("<4sQQ")


def serialize_engine(onnx_bytes, profiles=(), version=VERSIONS[11], **extras):
    """`onnx_bytes` is a self-contained model. `profiles` is a list of {input: (min, opt, max)}.

    The runtime acts on these `extras`, and keeps any others for tests to read:
    formats, dtypes, locations: {tensor: the name of an enum member}, in place of what the model says
    plugins: names of libraries that must be loaded;  dla: whether it was built for a DLA core
    capturable: False where a CUDA graph cannot be captured;  scratch_bytes: what a context allocates
    """
    listed = [
        {name: [list(map(int, shape)) for shape in shapes] for name, shapes in profile.items()}
        for profile in profiles
    ]
    description = json.dumps({"version": version, "profiles": listed, **extras}).encode()
    return _HEADER.pack(MAGIC, len(description), len(onnx_bytes)) + description + bytes(onnx_bytes)


def parse_engine(data):
    """The description and the ONNX bytes. Raises ValueError, in words like TensorRT's."""
    data = bytes(data)
    if len(data) < _HEADER.size or not data.startswith(MAGIC):
        raise ValueError("Serialization assertion header.magicTag == kEXPECTED_MAGIC_TAG failed.")
    _, described, model = _HEADER.unpack_from(data)
    if len(data) != _HEADER.size + described + model:
        raise ValueError("Serialization assertion plan->header.size == blobSize failed.")
    return json.loads(data[_HEADER.size :][:described]), data[_HEADER.size + described :]
