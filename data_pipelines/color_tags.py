"""Identifies color spaces by CICP code points or by an ICC profile."""

from typing import NamedTuple

# Code points of ITU-T H.273 (CICP). Adobe RGB has none, so it is represented by -1.
BT709, UNSPECIFIED, BT2020, ADOBE_RGB = 1, 2, 9, -1
LINEAR, PQ, HLG = 8, 16, 18
# The x and y of red, green and blue. All other primaries are close to sRGB's.
PRIMARIES = {
    BT709: (0.640, 0.330, 0.300, 0.600, 0.150, 0.060),
    BT2020: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # DCI-P3
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # Display P3
    ADOBE_RGB: (0.640, 0.330, 0.210, 0.710, 0.150, 0.060),
}


class Cicp(NamedTuple):
    """The code points of a color space's primaries and transfer function."""

    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)

    @property
    def is_srgb(self) -> bool:
        is_wide = self.primaries in PRIMARIES and self.primaries != BT709
        return not (is_wide or self.is_hdr or self.transfer == LINEAR)


ColorSpace = Cicp | bytes | None  # tags, an ICC profile, or sRGB
