"""Tests DINOv2 and DETR against the transformers library, and the token features."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax.traverse_util import flatten_dict, unflatten_dict
from helpers import (
    build_training_model,
    make_noise_image,
    make_portrait_image,
    make_tiny_config,
    require_hub_weights,
)

from data_pipelines.inputs import Batch, stack_padded_by_name
from data_pipelines.tokens import PatchListTransform
from point_jax.detectors import detr
from point_jax.models.build import initialize_variables
from point_jax.models.detr import DetrNetwork
from point_jax.models.features.tokens import _compute_pooling_weights
from point_jax.models.trunks.resnet import ResNet
from point_jax.models.trunks.vit import Dinov2

pytestmark = pytest.mark.slow


def split_into_patches(image, cells):
    """Returns the image's patches, padded with NaN to `cells`, and the shape of their grid."""
    grid = np.array(image.shape[:2]) // 14
    corners = [(14 * row, 14 * column) for row, column in np.ndindex(*grid)]
    patches = np.full((cells, 14, 14, 3), np.nan, np.float32)
    patches[: len(corners)] = [image[y : y + 14, x : x + 14] for y, x in corners]
    return patches, grid


def assert_same_tokens(trunk, weights, torch_model, images, tolerance=1e-4):
    """Compares `trunk` on one padded batch with `torch_model` on each image separately."""
    shapes = jax.eval_shape(trunk.init, jax.random.key(0), images[0][None], np.ones(1, bool))
    variables = unflatten_dict(trunk.pretrained(weights, flatten_dict(shapes)))
    cells = 3 + max(image.size for image in images) // (14 * 14 * 3)
    patches, grids = map(
        np.stack, zip(*(split_into_patches(image, cells) for image in images), strict=True)
    )
    actual = jax.jit(trunk.apply, static_argnames="method")(
        variables, patches, grids, method="compute_tokens"
    )
    for index, image in enumerate(images):
        with torch.no_grad():
            pixels = torch.tensor(image).permute(2, 0, 1)[None]
            expected = torch_model(pixels, output_attentions=True, output_hidden_states=True)
        valid_count = grids[index].prod()
        last_hidden = expected.last_hidden_state[0]
        earlier_hidden = expected.hidden_states[3 * len(expected.attentions) // 4][0]
        attention = torch.stack(expected.attentions)[:, 0, :, 0, 1:]
        np.testing.assert_allclose(actual.class_token[index], last_hidden[0], atol=tolerance)
        np.testing.assert_allclose(
            actual.patch_tokens[index, :valid_count], last_hidden[1:], atol=tolerance
        )
        np.testing.assert_allclose(
            actual.intermediate_tokens[index, :valid_count], earlier_hidden[1:], atol=tolerance
        )
        np.testing.assert_allclose(actual.attention[index, ..., :valid_count], attention, atol=1e-5)
        assert not actual.attention[index, ..., valid_count:].any()


def test_dinov2_matches_transformers_for_any_grid_with_padding(tmp_path):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=24, num_hidden_layers=3, num_attention_heads=6, image_size=518
    )
    torch_model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    for parameter in torch_model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    torch_model.save_pretrained(tmp_path)
    rng = np.random.default_rng(0)
    grids = [(1, 1), (5, 3), (2, 45), (37, 1)]
    images = [rng.normal(size=(14 * rows, 14 * columns, 3)).astype("f") for rows, columns in grids]
    trunk = Dinov2(head_width=4, stages=1)
    assert_same_tokens(trunk, str(tmp_path / "model.safetensors"), torch_model, images)


def test_pretrained_dinov2_matches_transformers_on_real_image():
    trunk = Dinov2()
    name, revision = require_hub_weights(trunk.named_weights["dinov2"])
    torch_model = transformers.AutoModel.from_pretrained(
        name, revision=revision, attn_implementation="eager"
    )
    image = np.asarray(
        trunk.normalise(jnp.asarray(make_portrait_image().resize((252, 140)))[None])
    )[0]
    # Outputs reach 20, and transformers itself differs by 4e-4 between float32 and float64.
    assert_same_tokens(trunk, "dinov2", torch_model, [image], tolerance=1e-3)


def test_detr_matches_transformers():
    name, revision = require_hub_weights(detr.WEIGHTS)
    torch_model = transformers.DetrForObjectDetection.from_pretrained(name, revision=revision)
    image = np.asarray(
        ResNet().normalise(jnp.asarray(make_portrait_image().resize((300, 170)))[None])
    )
    logits, boxes = jax.jit(DetrNetwork().apply)(
        detr.read_variables(detr._locate_weights(None)), image
    )
    with torch.no_grad():
        expected = torch_model.double()(torch.tensor(image).permute(0, 3, 1, 2).double())
    # Logits reach 20, and transformers' own float32 differs from these by 3e-4.
    np.testing.assert_allclose(logits, expected.logits, atol=1e-3)
    np.testing.assert_allclose(boxes, expected.pred_boxes, atol=1e-4)


def test_region_pooling_weights_equal_pixel_coverage():
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 20, (6, 2))
    regions = np.hstack([starts, starts + rng.integers(1, 11, (6, 2))])  # in tenths of a patch
    fractions = _compute_pooling_weights(jnp.asarray(regions[None] / 10), jnp.array([[3, 4]]), 14)[
        0
    ]
    for (left, top, right, bottom), actual in zip(regions, fractions, strict=True):
        covered = np.zeros((30, 40))
        covered[top:bottom, left:right] = 1
        expected = covered.reshape(3, 10, 4, 10).sum(axis=(1, 3)).ravel() / covered.sum()
        np.testing.assert_allclose(actual, [*expected, 0, 0], atol=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000), (480, 640)])
@pytest.mark.parametrize("kind", ["face", "body"])
def test_patch_list_transform_gives_fixed_shape_and_regions_within_grid(size, kind):
    height, width = size
    boxes = np.array([[0, 0, width, height], [width - 1, height - 1, width, height]], float)
    image, people = PatchListTransform(112, 14, kind)(make_noise_image(*size), boxes)
    assert image["patches"].shape == (64, 14, 14, 3)
    assert 56 < image["grid"].prod() <= 64
    starts, ends = np.split(people["regions"], 2, axis=-1)
    assert (starts >= 0).all()
    assert (starts < ends).all()
    assert (ends <= image["grid"][::-1] + 1e-4).all()


def test_token_logits_are_invariant_to_batching_padding_and_order():
    settings = {"features": "tokens", "trunk": "dinov2_small", "frame_size": 70}
    model = build_training_model(make_tiny_config({"model": settings}))
    variables = initialize_variables(model, "random", 0)
    transform = model.features.transform("face")
    boxes = np.array([[2.0, 3, 12, 15], [20, 5, 28, 14], [8, 18, 19, 29]])

    def compute_logits(examples, people):
        images, person_arrays = zip(*(transform(*example) for example in examples), strict=True)
        mask = np.arange(people) < np.array([[len(boxes)] for _, boxes in examples])
        count = len(examples)
        stacks = (
            stack_padded_by_name(images, count),
            stack_padded_by_name(person_arrays, count, people),
        )
        return jax.jit(model.apply)(variables, Batch(*stacks, mask, mask))

    single_logits = compute_logits([(make_noise_image(30, 70), boxes)], 3)[0]
    batched_logits = compute_logits(
        [(make_noise_image(50, 30, 1), boxes[:2]), (make_noise_image(30, 70), boxes[::-1])], 5
    )[1]
    assert np.ptp(single_logits[:, 1]) > 1e-3
    np.testing.assert_allclose(batched_logits[2::-1], single_logits, atol=1e-5)
