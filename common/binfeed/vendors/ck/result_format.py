"""CK's result files as outputs to score: NAME.rgb8.txt or NAME.rgbf32.txt, with a number a line."""

import re

from binfeed.vendors.ck.layout import SUFFIXES
from binfeed.vendors.formats import VendorFormat, files_named
from binfeed.vendors.plain import TEXT

_INPUT_SUFFIXES = tuple(SUFFIXES.values())

FORMATS = (
    VendorFormat(
        tool="ck",
        file_type=TEXT,
        find_files=files_named(f"(?P<input>.+(?:{'|'.join(map(re.escape, _INPUT_SUFFIXES))}))"),
        example="{}" + _INPUT_SUFFIXES[0],
        input_suffixes=_INPUT_SUFFIXES,
    ),
)
