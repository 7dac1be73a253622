"""The outside tools whose outputs binfeed reads. To add one, write its module and give it a line here."""

from binfeed.runtime.vendors import ascend, plain, qualcomm, trtexec
from binfeed.runtime.vendors.ck import results as ck
from binfeed.runtime.vendors.formats import VendorFormat

# Where two formats explain a folder equally well, the earlier wins.
VENDORS = [
    ck,
    plain,
    trtexec,
    ascend,
    qualcomm,
]


def all_formats() -> list[VendorFormat]:
    return [each for vendor in VENDORS for each in vendor.FORMATS]
