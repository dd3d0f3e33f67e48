"""Extracts an image's creator, credit and rights metadata.

Each block is rebuilt from an allowlist, since any other field might reveal the location.
"""

import contextlib
import struct
from typing import cast
from xml.etree import ElementTree

from PIL import ExifTags, Image, ImageFile, IptcImagePlugin

from data_pipelines.images.errors import PILLOW_DECODE_ERRORS

_EXIF_TAGS = (ExifTags.Base.Artist, ExifTags.Base.Copyright)
_IPTC_CHARACTER_SET = (1, 90)
# By-line, its title, credit, source and copyright notice.
_IPTC_DATASETS = (_IPTC_CHARACTER_SET, (2, 80), (2, 85), (2, 110), (2, 115), (2, 116))
_NAMESPACES = {
    "x": "adobe:ns:meta/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
}
_XMP_PROPERTIES = (
    *("dc:creator", "dc:rights", "photoshop:Credit", "photoshop:Source"),
    *("xmpRights:Marked", "xmpRights:Owner", "xmpRights:UsageTerms", "xmpRights:WebStatement"),
)
_MAX_BLOCK_BYTES = 60_000  # a JPEG segment holds 64 KB

for _prefix, _uri in _NAMESPACES.items():
    ElementTree.register_namespace(_prefix, _uri)


def read_credits(image: Image.Image) -> dict[str, bytes]:
    """Returns the filtered "exif", "xmp" and "iptc" blocks, omitting any that has no credit."""
    blocks = {}
    extractors = {"exif": _extract_exif, "xmp": _extract_xmp, "iptc": _extract_iptc}
    for name, extract in extractors.items():
        with contextlib.suppress(*PILLOW_DECODE_ERRORS, AttributeError):
            if 0 < len(block := extract(image)) <= _MAX_BLOCK_BYTES:
                blocks[name] = block
    return blocks


def read_exif_credits(image: Image.Image) -> dict[int, bytes]:
    """Returns the raw bytes of the artist and copyright tags, which Pillow decodes as Latin-1."""
    tags = image.getexif()
    return {tag: tags[tag].encode("latin-1") for tag in _EXIF_TAGS if tag in tags}


def build_iptc_segment(iptc: bytes) -> bytes:
    """Returns a JPEG APP13 segment, with one Photoshop resource that holds the IPTC datasets."""
    resource = b"8BIM\x04\x04\0\0" + struct.pack(">I", len(iptc)) + iptc + bytes(len(iptc) % 2)
    payload = b"Photoshop 3.0\0" + resource
    return b"\xff\xed" + struct.pack(">H", len(payload) + 2) + payload


def _extract_exif(image: Image.Image) -> bytes:
    exif = Image.Exif()
    exif.update(read_exif_credits(image))
    return exif.tobytes() if exif else b""


def _extract_iptc(image: Image.Image) -> bytes:
    datasets = IptcImagePlugin.getiptcinfo(cast(ImageFile.ImageFile, image)) or {}
    keys = [key for key in _IPTC_DATASETS if datasets.get(key)]
    if set(keys) <= {_IPTC_CHARACTER_SET}:
        return b""
    block = b""
    for key in keys:
        values = datasets[key]
        for value in filter(None, values if isinstance(values, list) else [values]):
            block += struct.pack(">3BH", 0x1C, *key, len(value)) + value
    return block


def _extract_xmp(image: Image.Image) -> bytes:
    packet = image.info.get("xmp") or b""
    packet = packet.encode() if isinstance(packet, str) else bytes(packet).rstrip(b"\0")
    if not packet or b"<!DOCTYPE" in packet or b"\0" in packet:  # entities need a DOCTYPE
        return b""
    root = ElementTree.Element(_qualify_name("x:xmpmeta"))
    rdf = ElementTree.SubElement(root, _qualify_name("rdf:RDF"))
    filtered = ElementTree.SubElement(rdf, _qualify_name("rdf:Description"))
    source = ElementTree.fromstring(packet)
    for source_rdf in source.iter(_qualify_name("rdf:RDF")):
        for description in source_rdf:
            for name in map(_qualify_name, _XMP_PROPERTIES):
                if name in description.attrib:
                    filtered.set(name, description.attrib[name])
                filtered.extend(description.findall(name))
    if not (len(filtered) or filtered.attrib):
        return b""
    filtered.set(_qualify_name("rdf:about"), "")
    return ElementTree.tostring(root, "utf-8")


def _qualify_name(name: str) -> str:
    prefix, local_name = name.split(":")
    return f"{{{_NAMESPACES[prefix]}}}{local_name}"
