"""Tests the download of the coco set against a local server."""

import csv
import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from data_pipelines.errors import UserError
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.reader import read_annotations
from recipes import coco


@pytest.fixture
def server_url(tmp_path):
    (tmp_path / "site/mirror").mkdir(parents=True)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_resizes_photos_falls_back_to_mirror_and_resumes(server_url, tmp_path):
    rows = [f"images/{name}.jpg,640,427,{server_url}/{name}.jpg" for name in "ab"]
    sources, labels, output = (tmp_path / name for name in ("sources.csv", "labels.csv", "coco"))
    sources.write_text("\n".join(["image,source_width,source_height,url", *rows]))
    labels.write_text("the labels")
    stripes = np.zeros((427, 640, 3), np.uint8)
    stripes[:, np.arange(640) % 4 < 2] = 255  # too fine for 256 pixels, but not for 384
    Image.fromarray(stripes).save(tmp_path / "site/a.jpg")
    Image.new("RGB", (500, 374)).save(tmp_path / "site/b.jpg")  # a placeholder of another shape

    with pytest.raises(UserError, match=r"1 photos are missing.*b\.jpg.*500×374"):
        coco.write_dataset(output, labels, sources, [f"{server_url}/mirror"])
    assert not (output / "people.csv").exists()
    (tmp_path / "site/a.jpg").rename(tmp_path / "site/mirror/b.jpg")
    coco.write_dataset(output, labels, sources, [f"{server_url}/mirror"])
    assert (output / "people.csv").read_text() == "the labels"
    for name in "ab":
        image = Image.open(output / f"images/{name}.jpg")
        assert image.size == (384, 256)
        assert np.std(image) < np.std(Image.fromarray(stripes).resize(image.size)) / 2


def test_every_labelled_photo_has_a_source_that_contains_its_boxes():
    with coco.SOURCES_PATH.open() as stream:
        sources = {row["image"]: row for row in csv.DictReader(stream)}
    entries = read_annotations(coco.LABELS_PATH, ClassSelection()).entries
    assert {entry.name for entry in entries} == set(sources)
    for entry in entries:
        size = np.array(
            [sources[entry.name][f"source_{side}"] for side in ("width", "height")], int
        )
        assert (entry.to_raw_record().boxes[:, 2:] <= 384 * size / size.max() + 1).all()
