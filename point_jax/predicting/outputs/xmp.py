"""Writes an XMP sidecar for each image, with IPTC image regions for its main person and crops."""

import logging
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from data_pipelines.boxes import normalize_boxes
from data_pipelines.errors import UserError
from data_pipelines.utils.hashing import hash_json
from point_jax.predicting.manifest import Source
from point_jax.predicting.outputs.base import OUTPUTS, Results
from point_jax.predicting.outputs.framed import FramedOutput
from point_jax.predicting.schema import ImagePrediction, get_crop_boxes, get_main_people

_LOGGER = logging.getLogger(__name__)

_VOCABULARIES = "http://cv.iptc.org/newscodes"
_PACKET_TEMPLATE = """\
<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="point_jax">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about=""
    xmlns:xmp="http://ns.adobe.com/xap/1.0/"
    xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/">
   <Iptc4xmpExt:ImageRegion>
    <rdf:Bag>
{regions}\
    </rdf:Bag>
   </Iptc4xmpExt:ImageRegion>
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>
"""
_REGION_TEMPLATE = """\
     <rdf:li rdf:parseType="Resource">
      <Iptc4xmpExt:RegionBoundary rdf:parseType="Resource">
       <Iptc4xmpExt:rbShape>rectangle</Iptc4xmpExt:rbShape>
       <Iptc4xmpExt:rbUnit>relative</Iptc4xmpExt:rbUnit>
       <Iptc4xmpExt:rbX>{x:.6f}</Iptc4xmpExt:rbX>
       <Iptc4xmpExt:rbY>{y:.6f}</Iptc4xmpExt:rbY>
       <Iptc4xmpExt:rbW>{width:.6f}</Iptc4xmpExt:rbW>
       <Iptc4xmpExt:rbH>{height:.6f}</Iptc4xmpExt:rbH>
      </Iptc4xmpExt:RegionBoundary>
      <Iptc4xmpExt:rId>{identifier}</Iptc4xmpExt:rId>
      {name}
{terms}\
     </rdf:li>
"""
_NAME_TEMPLATE = """\
<Iptc4xmpExt:Name><rdf:Alt><rdf:li xml:lang="x-default">{}</rdf:li></rdf:Alt></Iptc4xmpExt:Name>"""
_TERM_TEMPLATE = """\
      <Iptc4xmpExt:{field}><rdf:Bag><rdf:li rdf:parseType="Resource">
       <xmp:Identifier><rdf:Bag><rdf:li>{uri}</rdf:li></rdf:Bag></xmp:Identifier>
       {name}
      </rdf:li></rdf:Bag></Iptc4xmpExt:{field}>
"""
# Each term's field, its path among IPTC's vocabularies, and its name.
_MAIN_PERSON_TERMS = (
    ("rCtype", "imageregiontype/human", "human"),
    ("rRole", "imageregionrole/mainSubjectArea", "main subject area"),
)
_CROP_TERMS = (("rRole", "imageregionrole/cropping", "cropping"),)


@OUTPUTS.register("xmp")
class XmpSidecars(FramedOutput):
    """Names the sidecar of a.jpg a.jpg.xmp, as a.xmp may belong to the raw file a.cr3."""

    help = (
        "The directory in which to write XMP sidecars, with IPTC image regions for the main "
        "person and any crops. It may be the images' own."
    )
    owns_directory = False
    _labels = ("xmp", "sidecar", "Writing sidecars")

    def __init__(self, path: Path, **options: Any) -> None:
        super().__init__(path, **options)
        self._selects_crops = bool(options)
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is a file; give --xmp a directory.")

    def add_fields(self, prediction: ImagePrediction) -> ImagePrediction:
        return super().add_fields(prediction) if self._selects_crops else prediction

    def write(self, results: Results) -> None:
        super().write(results)
        _LOGGER.info(f"The sidecars are in {self.path}")

    def _write_files(self, source: Source, prediction: ImagePrediction) -> None:
        file = self.path / f"{self._job.get_relative_name(source.path)}.xmp"
        packet = _PACKET_TEMPLATE.format(regions="".join(_iter_regions(prediction)))
        content_key = hash_json([source.signature, packet])
        if not self._manifest.is_current(file, source, content_key, self._job.overwrite):
            self._manifest.write_file(file, source, content_key, packet.encode())


def _iter_regions(prediction: ImagePrediction) -> Iterator[str]:
    def format_region(name: str, box: Sequence[float], terms: Sequence[Sequence[str]]) -> str:
        size = (prediction["width"], prediction["height"])
        left, top, right, bottom = normalize_boxes(np.array([box]), size)[0]
        formatted_terms = (
            _TERM_TEMPLATE.format(
                field=field, uri=f"{_VOCABULARIES}/{path}", name=_NAME_TEMPLATE.format(term_name)
            )
            for field, path, term_name in terms
        )
        return _REGION_TEMPLATE.format(
            x=left,
            y=top,
            width=right - left,
            height=bottom - top,
            identifier=name.replace(" ", "-"),
            name=_NAME_TEMPLATE.format(name),
            terms="".join(formatted_terms),
        )

    for person in get_main_people(prediction):
        yield format_region(f"main person {person['rank']:d}", person["box"], _MAIN_PERSON_TERMS)
    for name, box in get_crop_boxes(prediction).items():
        yield format_region(escape(f"crop {name}".strip(), quote=True), box, _CROP_TERMS)
