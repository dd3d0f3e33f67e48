import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_noise_image
from PIL import Image

from data_pipelines.images.resize import BilinearCropper
from data_pipelines.patches import PatchTransform
from point_jax.models.features.patches import compute_heat_map_factors


def render_heat_map(cells, size):
    x_profile, y_profile = compute_heat_map_factors(jnp.asarray(cells), size)
    return np.outer(y_profile[0], x_profile[0])


@pytest.mark.parametrize(
    ("kind", "released", "expected"),
    [
        ("face", False, [-15, 70, 65, 230]),
        ("body", False, [-5, 50, 55, 170]),
        ("face", True, [0, 70, 55, 200]),
        ("body", True, [15, 90, 35, 130]),
    ],
)
def test_patch_transform_computes_exterior_region(kind, released, expected):
    box = np.array([[20.0, 100, 30, 120]])
    assert PatchTransform(8, kind, released).compute_exterior_boxes(box, 300, 200).tolist() == [
        expected
    ]


def test_bilinear_cropper_matches_pillow():
    source_image = Image.fromarray(make_noise_image(12, 16)).resize(
        (641, 483), Image.Resampling.BICUBIC
    )
    cropper, rng = BilinearCropper(np.asarray(source_image)), np.random.default_rng(0)
    for _ in range(30):
        corner = rng.uniform(0, 100, 2)
        region = np.append(corner, corner + rng.uniform(5, 380, 2))
        expected = np.array(
            source_image.resize((64, 64), Image.Resampling.BILINEAR, tuple(region)), int
        )
        assert np.abs(cropper(region, 64) - expected).mean() < 1.5


def test_bilinear_cropper_downscales_without_aliasing():
    patch = BilinearCropper(make_noise_image(1000, 1000))(np.array([0.0, 0, 1000, 1000]), 32)
    assert patch.std() < 4  # the std is 74 for the noise, and 37 for a mean of four pixels


def test_bilinear_cropper_pads_with_mean_color():
    patch = BilinearCropper(np.zeros((40, 40, 3), np.uint8))(np.array([-40.0, 0, 40, 40]), 16)
    assert (patch[:, :7] == [124, 116, 104]).all()
    assert not patch[1:-1, 9:-1].any()


def test_released_preprocessing_matches_pillow_nearest_neighbor():
    pixels, box = make_noise_image(150, 211), (31, 17, 120, 70)
    inputs = PatchTransform(224, "body", released=True)(pixels, np.array([box]) + 0.4)

    def resize_nearest(image):
        return np.asarray(image.resize((224, 224), Image.Resampling.NEAREST))

    mask = Image.new("L", (211, 150))
    mask.paste(1, box)
    np.testing.assert_array_equal(inputs.image["scene"], resize_nearest(Image.fromarray(pixels)))
    np.testing.assert_array_equal(
        inputs.people["interior"][0], resize_nearest(Image.fromarray(pixels).crop(box))
    )
    np.testing.assert_array_equal(
        render_heat_map(inputs.people["cells"], 224), resize_nearest(mask)
    )


def test_patch_transform_flips_boxes_with_pixels():
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[8:24, 4:20] = 255
    lefts = set()
    for seed in range(12):
        rng = np.random.default_rng(seed)
        image, people = PatchTransform(64, "body")(pixels, np.array([[4.0, 8, 20, 24]]), rng)
        np.testing.assert_array_equal(
            render_heat_map(people["cells"], 64) * 255, image["scene"][..., 0]
        )
        assert people["interior"].mean() > 245
        lefts.add(people["cells"][0, 0])
    assert lefts == {4, 44}


def test_patch_transform_random_crop_area_matches_paper():
    ramps = np.stack([*np.mgrid[:256, :256], np.zeros((256, 256))], -1).astype(np.uint8)
    boxes = np.tile([108.0, 108, 148, 148], (40, 1))
    people = PatchTransform(240, "body")(ramps, boxes, np.random.default_rng(0)).people
    area_fractions = (
        np.ptp(people["exterior"][..., :2], axis=(1, 2)).astype(float).prod(axis=1) / 239**2
    )
    assert 0.79 < area_fractions.min() < 0.81
    assert 0.84 < area_fractions.max() < 0.86


def test_heat_map_marks_one_cell_for_tiny_face():
    people = PatchTransform(16, "face")(
        make_noise_image(400, 400), np.array([[101.0, 101, 103, 103]])
    ).people
    assert render_heat_map(people["cells"], 16).sum() == 1
