"""Tests crops, CSV files and reports that are shared, moved or regenerated."""

import codecs
import csv
import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from command_server import run_command
from helpers import load_jsonl, make_noise_image, write_scenes
from PIL import ExifTags, Image, ImageCms, IptcImagePlugin, PngImagePlugin

import point_jax
from data_pipelines import images
from data_pipelines.color_tags import Cicp
from data_pipelines.images import credits
from data_pipelines.images.color import read_color_space
from data_pipelines.records import Record
from point_jax import PhotoError, UserError
from point_jax.predicting.run import predict

BOXES = [[20, 20, 70, 80]]
ORANGE = (160, 90, 60)
XMP = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:exif="http://ns.adobe.com/exif/1.0/"
 xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/" photoshop:Credit="Agency"
 photoshop:City="Secretville" exif:GPSLatitude="48,51.5N">
<dc:creator><rdf:Seq><rdf:li>Zoë</rdf:li></rdf:Seq></dc:creator>
</rdf:Description></rdf:RDF></x:xmpmeta>""".encode()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "my job/in").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "my job")


def run_predict(directory="in", **flags):
    """Ranks one box in each file of `directory`."""
    rows = [f"{file},20,20,50,60" for file in sorted(Path(directory).iterdir())]
    Path("boxes.csv").write_text("\n".join(["image,x,y,width,height", *rows]), encoding="utf-8")
    return predict([str(directory)], model="max_scale", boxes="boxes.csv", **flags)


def write_images(*names):
    for seed, name in enumerate(names):
        Image.fromarray(make_noise_image(100, 150, seed)).save(f"in/{name}")


def read_column(file, column):
    with open(file, encoding="utf-8-sig") as stream:
        return [row[column] for row in csv.DictReader(stream)]


def write_tagged_image(name, cicp):
    image = Image.new("RGB", (150, 100), ORANGE)
    if name.endswith(".png"):
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([*cicp, 0, 1]))
        image.save(name, pnginfo=chunks)
    elif name.endswith(".avif"):
        image.save(stream := io.BytesIO(), "AVIF", quality=100)
        head, tag, tail = stream.getvalue().partition(b"colrnclx")
        Path(name).write_bytes(head + tag + bytes([0, cicp[0], 0, cicp[1]]) + tail[4:])
    else:
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = {0xA001: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
        image.save(name, exif=exif, quality=100)


@pytest.mark.parametrize(
    ("name", "cicp"),
    [("a.png", (9, 16)), ("a.png", (12, 13)), ("a.avif", (9, 16)), ("a.jpg", (-1, -1))],
)
def test_crops_preserve_tagged_color_space(name, cicp):
    write_tagged_image(f"in/{name}", cicp)
    run_predict(crops="crops")
    with open(f"crops/{name}", "rb") as file, Image.open(file) as crop:
        assert read_color_space(crop, file) == Cicp(*cicp)
        np.testing.assert_allclose(crop.getpixel((9, 9)), ORANGE, atol=3)


@pytest.mark.parametrize(
    ("name", "cicp", "gamma", "to_srgb"),
    [
        # The published matrices from linear Display P3 and Adobe RGB to linear sRGB.
        ("a.png", (12, 13), None, [[1.225, -0.225, 0], [-0.042, 1.042, 0], [-0.02, -0.079, 1.098]]),
        ("a.jpg", None, 2.2, [[1.398, -0.398, 0], [0, 1, 0], [0, -0.043, 1.043]]),
    ],
)
def test_derived_images_are_converted_to_srgb(name, cicp, gamma, to_srgb):
    write_tagged_image(f"in/{name}", cicp)
    encoded = np.divide(ORANGE, 255)
    linear = to_srgb @ (encoded**gamma if gamma else ((encoded + 0.055) / 1.055) ** 2.4)
    expected = 255 * (1.055 * linear ** (1 / 2.4) - 0.055)
    assert abs(expected - ORANGE).max() > 8

    run_predict(report="report")
    ranking = point_jax.load("max_scale").rank(f"in/{name}", BOXES)
    thumbnail = Image.open(next(Path("report/thumbnails").iterdir()))
    for image in (thumbnail, ranking.plot(), ranking.crop("1:1")):
        np.testing.assert_allclose(np.asarray(image)[-3, -3], expected, atol=3)


def test_thumbnail_is_converted_from_icc_profile():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, green = profile.index(b"rXYZ"), profile.index(b"gXYZ")
    profile[red], profile[green] = profile[green], profile[red]  # swaps the red and green primaries
    Image.new("RGB", (150, 100), ORANGE).save("in/a.png", icc_profile=bytes(profile))
    run_predict(report="report")
    thumbnail = Image.open(next(Path("report/thumbnails").iterdir()))
    np.testing.assert_allclose(thumbnail.getpixel((9, 9)), [90, 160, 60], atol=3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
def test_crops_keep_credits_and_strip_location(suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Copyright] = "(c) Agency"
    exif[ExifTags.Base.ImageDescription] = "At Secretville"
    iptc = b"\x1c\x02\x50\0\3Ann\x1c\x02\x5a\0\x0bSecretville"
    options = {"exif": exif, "xmp": XMP}
    if suffix == "jpg":
        options["extra"] = credits.build_iptc_segment(iptc)
    elif suffix == "png":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", XMP)
    elif suffix == "tif":
        options = {"tiffinfo": {**exif, 700: XMP, 33723: iptc}}
    Image.fromarray(make_noise_image(100, 150)).save(f"in/a.{suffix}", **options)
    run_predict(crops="crops")

    content = Path(f"crops/a.{suffix}").read_bytes()
    assert not any(secret in content for secret in (b"Secretville", b"GPSLatitude"))
    with Image.open(f"crops/a.{suffix}") as crop:
        assert crop.getexif()[ExifTags.Base.Copyright] == "(c) Agency"
        assert all(text.encode() in crop.info["xmp"] for text in ("Zoë", 'Credit="Agency"'))
        if suffix in ("jpg", "tif"):
            assert IptcImagePlugin.getiptcinfo(crop) == {(2, 80): b"Ann"}


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_predict_warns_when_cropping_animation(suffix, capsys):
    first, *other_frames = (Image.new("RGB", (150, 100), color) for color in ("red", "blue"))
    first.save(f"in/a.{suffix}", save_all=True, append_images=other_frames)
    write_images("still.png")
    run_predict(crops="crops")
    assert "only the first frame of 1 animated" in capsys.readouterr().err


def test_decode_skips_tiff_preview():
    preview, full_image = Image.new("RGB", (16, 12)), Image.new("RGB", (160, 120))
    preview.save("raw.tif", tiffinfo={254: 1})
    with pytest.raises(PhotoError, match=r"Only a preview of raw\.tif"):
        images.size_of(Record("raw.tif", np.zeros((0, 4))))
    full_image.encoderinfo = {"tiffinfo": {254: 0}}
    preview.save("both.tif", tiffinfo={254: 1}, save_all=True, append_images=[full_image])
    assert images.decode_image(Record("both.tif", np.zeros((0, 4)))).shape == (120, 160, 3)


def test_decode_ignores_hot_pixel_when_scaling_16_bit_gray():
    values = np.full((100, 150), 2000, np.uint16)
    values[0, 0] = 65535
    Image.fromarray(values).save("in/a.png")
    pixels = images.decode_image(Record("in/a.png", np.zeros((0, 4))))
    assert (pixels[0, 0, 0], pixels[50, 50, 0]) == (255, 125)


@pytest.mark.parametrize("aspect", ["1:1", "9:16"])
def test_crops_resume_after_project_directory_is_renamed(aspect, tmp_path, monkeypatch):
    write_images("a.jpg", "b.jpg")
    run_predict(crops="crops", output="out.csv")
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "renamed"))
    Image.fromarray(make_noise_image(100, 150, 7)).save("in/b.jpg")
    summary = run_predict(crops="crops", output="out.csv", aspect=aspect)
    assert (summary.resumed_count, summary.ranked_count, summary.failed_count) == (1, 1, 0)


@pytest.mark.parametrize("preserves_mtime", [True, False])
def test_csv_output_has_no_duplicates_after_input_directory_is_renamed(preserves_mtime):
    write_images("a.jpg", "b.jpg")
    run_predict(output="out.csv")
    shutil.copytree("in", "wedding", copy_function=shutil.copy2 if preserves_mtime else shutil.copy)
    shutil.rmtree("in")
    assert run_predict("wedding", output="out.csv").resumed_count == 2 * preserves_mtime
    assert read_column("out.csv", "image") == ["wedding/a.jpg", "wedding/b.jpg"]


def test_predict_lists_stale_crops(capsys):
    write_images("a.jpg", "b.jpg", "c.jpg")
    run_predict(crops="crops")
    assert "stale" not in capsys.readouterr().err
    Path("in/a.jpg").unlink()
    Path("in/b.jpg").write_text("corrupt")
    run_predict(crops="crops", aspect="9:16")
    assert "left unchanged: crops/a.jpg, crops/b.jpg\n" in capsys.readouterr().err


def test_csv_output_starts_with_byte_order_mark():
    write_images("Zoë.jpg")
    run_predict(output="out.csv")
    assert Path("out.csv").read_bytes().startswith(codecs.BOM_UTF8 + b"image,")
    assert predict([], model="max_scale", boxes="out.csv", output="again.jsonl").ranked_count == 1


@pytest.mark.parametrize("is_in_working_directory", [True, False])
def test_outputs_contain_no_absolute_paths(is_in_working_directory, tmp_path):
    write_images("a.jpg", "c.jpg")
    Path("in/b.jpg").write_text("corrupt")
    directory = (
        Path("in").absolute()
        if is_in_working_directory
        else Path("in").rename(tmp_path / "image disk")
    )
    with Path("boxes.csv").absolute().open("w") as file:
        file.write(
            f"image,x,y,width,height\n{directory}/a.jpg,1,1,9,9\n{directory}/c.jpg,900,1,9,9"
        )
    flags = {"boxes": str(Path("boxes.csv").absolute()), "report": "report", "output": "out.csv"}
    assert predict([str(directory)], model="max_scale", **flags).failed_count == 2
    errors = " ".join(read_column("out.csv", "error"))
    assert "b.jpg is not an image" in errors
    assert "boxes.csv, row 3" in errors
    for text in (errors, Path("report/data.js").read_text()):
        assert tmp_path.name not in text
        assert "my job" not in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"crops": "crops", "aspect": "1080x1920"}, "a size in pixels"),
        ({"output": "a.xmp"}, r"cannot be a \.xmp file"),
        ({"output": "a.json"}, r"cannot be a \.json file"),
    ],
)
def test_predict_rejects_misleading_flag_value(flags, message):
    write_images("a.jpg")
    with pytest.raises(UserError, match=message):
        run_predict(**flags)


@pytest.mark.slow
def test_predict_rejects_repeated_flag():
    process = run_command("predict", "in", "--crops=crops", "--aspect=1:1", "--aspect=9:16")
    assert process.returncode == 1
    assert "--aspect is given 2 times" in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("media", ["photos", "video"])
def test_predict_imports_only_modules_available_on_windows(media):
    """Ranking images must not need PyAV either. Third-party modules may import POSIX ones."""
    write_scenes(Path(), 2)
    blocked_modules = [
        "array_record",
        "grain",
        "tensorflow_datasets",
        *["av"] * (media == "photos"),
    ]
    program = f"""
import builtins, sys
sys.modules.update(dict.fromkeys({blocked_modules}))
import_module = builtins.__import__
def import_portable(name, scope=None, *arguments, **options):
    is_first_party = (scope or {{}}).get("__name__", "").startswith(("point_jax", "data_pipelines"))
    assert not (is_first_party and name in ("fcntl", "resource", "pwd", "grp", "termios")), name
    return import_module(name, scope, *arguments, **options)
builtins.__import__ = import_portable
import point_jax.predict, point_jax.reframe, point_jax.rankers.point, point_jax.detectors.detr
from point_jax.predicting.run import predict
predict(["photos"], model="max_scale", boxes="boxes.csv", report="r", crops="c", output="o.jsonl")
if {media == "video"}:
    import point_jax.reframing.run, point_jax.video.pipeline
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert len(load_jsonl(Path("o.jsonl"))) == 2
