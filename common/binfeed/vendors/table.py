"""The outside tools whose outputs binfeed reads. To add one, write its module and give it a line here."""

from binfeed.vendors import ascend, plain, qualcomm, trtexec
from binfeed.vendors.ck import results as ck
from binfeed.vendors.formats import VendorFormat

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
