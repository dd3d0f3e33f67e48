"""Tests fused attention and its fallback. Without a GPU, XLA's implementation replaces cuDNN's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from point_jax.models import attention
from point_jax.models.trunks.vit import Dinov2
from point_jax.store.code_hash import hash_code

DOT_PRODUCT_ATTENTION = jax.nn.dot_product_attention


def attend_with_xla(*arrays, implementation, **options):
    assert implementation == "cudnn"
    return DOT_PRODUCT_ATTENTION(*arrays, **options)


def attend_without_mask(*arrays, **options):
    return DOT_PRODUCT_ATTENTION(*arrays)


def raise_unsupported(*arrays, **options):
    raise NotImplementedError("cuDNN is too old")


@pytest.fixture
def kernel_installer(monkeypatch):
    def install_kernel(kernel):
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)

    with jax.numpy_rank_promotion("allow"):
        yield install_kernel
    attention._verify_fused_attention.cache_clear()
    attention.compute_attention.clear_cache()


@pytest.mark.parametrize(
    ("kernel", "dtype", "is_fused", "warning"),
    [
        (attend_with_xla, jnp.bfloat16, True, ""),
        (attend_with_xla, jnp.float32, False, ""),
        (attend_without_mask, jnp.bfloat16, False, "Not equal to tolerance"),
        (raise_unsupported, jnp.bfloat16, False, "cuDNN is too old"),
    ],
)
def test_dinov2_fuses_attention_only_if_device_check_passes(
    kernel, dtype, is_fused, warning, kernel_installer, caplog
):
    attention._verify_fused_attention.cache_clear()
    kernel_installer(kernel)
    assert Dinov2(head_width=8).adapt_to_device("gpu", dtype).fused_attention == is_fused
    assert warning in caplog.text
    assert bool(caplog.text) == bool(warning)


def test_fused_dinov2_matches_plain_with_padding(kernel_installer):
    kernel_installer(attend_with_xla)
    patches = np.random.default_rng(0).standard_normal((2, 6, 14, 14, 3), np.float32)
    inputs = jnp.asarray(patches), jnp.array([[2, 3], [2, 2]])
    plain = Dinov2(head_width=8, stages=1)
    variables = jax.jit(lambda: plain.init(jax.random.key(0), *inputs, method="compute_tokens"))()
    expected, actual = (
        jax.jit(trunk.apply, static_argnames="method")(variables, *inputs, method="compute_tokens")
        for trunk in (plain, plain.clone(fused_attention=True))
    )
    np.testing.assert_allclose(actual.class_token, expected.class_token, atol=1e-5)
    np.testing.assert_allclose(actual.attention, expected.attention, atol=1e-5)
    np.testing.assert_allclose(actual.patch_tokens[:, :4], expected.patch_tokens[:, :4], atol=1e-5)


def test_fused_attention_does_not_change_stored_identity_of_trunk():
    trunk = Dinov2(fused_attention=True)
    assert "fused" not in repr(trunk)
    assert hash_code(trunk) == "e1484b56ee47a8da"  # as model format 3 stores it
