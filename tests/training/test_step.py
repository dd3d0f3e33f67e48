"""Tests the training step: invariance to padding, order and device count, and non-finite values."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from flax.traverse_util import flatten_dict
from helpers import assert_trees_close, build_training_model, make_random_batch, make_tiny_config

from point_jax.models.build import initialize_variables
from point_jax.models.features import drop_channels
from point_jax.runtime import parallel
from point_jax.training.losses import LOSSES, compute_per_image_loss, compute_per_person_loss
from point_jax.training.optimizer import build_optimizer, build_schedule, count_total_steps
from point_jax.training.state import StateLayout, create_train_state
from point_jax.training.step import build_step, compute_local_gradients

pytestmark = pytest.mark.slow


PERSON_COUNTS = [4, 2, 3]


class StepHarness:
    def __init__(self, values=None, platform="cpu"):
        config = make_tiny_config({"train.learning_rate": 0.1} | (values or {}))
        self.config = config
        self.make_batch = functools.partial(make_random_batch, features=config.model.features)
        self.model = build_training_model(config)
        self.variables = jax.device_get(
            initialize_variables(self.model, config.model.weights, seed=0)
        )
        schedule = build_schedule(config.train, image_count=100)
        self.optimizer = build_optimizer(config.train, schedule, self.model.get_parameter_role)
        self.layout = StateLayout(self.variables, self.model.get_parameter_role, platform)
        loss = LOSSES[config.train.loss]
        self.step = build_step(self.model, loss, self.optimizer, schedule, self.layout)

    def make_state(self, variables=None):
        return jax.device_get(create_train_state(variables or self.variables, self.optimizer))

    def run_step(self, batch, devices, state=None):
        shards = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), batch)
        packed, metrics = jax.device_get(
            self.step(self.layout.pack_state(state or self.make_state()), shards)
        )
        return self.layout.unpack_state(packed), metrics


@pytest.fixture(scope="module", params=["patches", "one_pass"])
def trainer(request):
    return StepHarness({"model.features": request.param, "model.dropout": 0.3})


@pytest.fixture(scope="module")
def forward_backward(trainer):
    """A function that returns train and eval logits, the loss, gradients and statistics."""

    @functools.partial(jax.pmap, axis_name=parallel.AXIS, in_axes=(None, 0), out_axes=None)
    def run_forward_backward(variables, batch):
        train_logits, _ = trainer.model.apply(variables, batch, train=True, mutable="batch_stats")
        logits = train_logits, trainer.model.apply(variables, batch)
        return logits, compute_local_gradients(
            trainer.model, compute_per_person_loss, variables, batch
        )

    return lambda batch: jax.device_get(
        run_forward_backward(trainer.variables, jax.tree.map(lambda x: x[None], batch))
    )


def pad_batch(batch, padding_batch):
    """Copies the valid entries of `batch` into the larger, fully masked `padding_batch`."""

    def copy_masked(target, values, mask):
        target[tuple(map(slice, mask.shape))][mask] = values[mask]

    for name, values in batch.images.items():
        copy_masked(padding_batch.images[name], values, batch.mask.any(axis=1))
    for target, values in zip(
        jax.tree.leaves(padding_batch[1:]), jax.tree.leaves(batch[1:]), strict=True
    ):
        copy_masked(target, values, batch.mask)
    return padding_batch


def test_per_person_loss_is_mean_cross_entropy_of_valid_people(trainer, forward_backward):
    batch = trainer.make_batch(PERSON_COUNTS, 4)
    (logits, _), (loss, _, _) = forward_backward(batch)
    log_p = scipy.special.log_softmax(logits[batch.mask], axis=-1)
    expected = -np.where(batch.labels[batch.mask], log_p[:, 1], log_p[:, 0]).mean()
    assert loss == pytest.approx(expected, abs=1e-5)


def test_per_image_loss_is_softmax_over_valid_people():
    batch = make_random_batch([4, 2, 0, 1], 4)
    logits = np.random.default_rng(0).normal(size=(4, 4, 2)).astype(np.float32)
    log_odds = logits[..., 1] - logits[..., 0]
    expected = -sum(scipy.special.log_softmax(log_odds[i, :n])[0] for i, n in [(0, 4), (1, 2)])
    logits[~batch.mask] = np.nan
    assert compute_per_image_loss(logits, batch.labels, batch.mask) == pytest.approx(
        (expected, 3), abs=1e-5
    )


@pytest.mark.parametrize(("images", "people"), [(3, 4), (5, 7)])
def test_step_is_invariant_to_padding(trainer, forward_backward, images, people):
    batch = trainer.make_batch(PERSON_COUNTS, 4)
    other = pad_batch(batch, trainer.make_batch([0] * images, people, seed=1))
    (logits, gradient_outputs) = forward_backward(batch)
    (other_logits, other_gradient_outputs) = forward_backward(other)
    assert_trees_close([x[other.mask] for x in other_logits], [x[batch.mask] for x in logits], 1e-4)
    assert_trees_close(other_gradient_outputs, gradient_outputs, 1e-4)


def test_step_is_invariant_to_person_order(trainer, forward_backward):
    batch, order = trainer.make_batch(PERSON_COUNTS, 4), [2, 0, 3, 1]
    shuffled = batch._replace(
        people={name: x[:, order] for name, x in batch.people.items()},
        mask=batch.mask[:, order],
        labels=batch.labels[:, order],
    )
    (logits, gradient_outputs) = forward_backward(batch)
    (shuffled_logits, shuffled_gradient_outputs) = forward_backward(shuffled)
    for expected, actual in zip(logits, shuffled_logits, strict=True):
        assert_trees_close(actual[shuffled.mask], expected[:, order][shuffled.mask], 1e-4)
    assert_trees_close(shuffled_gradient_outputs, gradient_outputs, 1e-4)


@pytest.mark.parametrize("counts", [[4, 2, 3, 1], [4, 2, 3, 0]], ids=["full", "idle device"])
def test_step_on_four_devices_matches_one_device(trainer, counts):
    batch = trainer.make_batch(counts, 4)
    state, metrics = trainer.run_step(batch, devices=4)
    assert metrics.is_finite
    assert metrics.gradient_norm > 0.1
    assert_trees_close((state, metrics), trainer.run_step(batch, devices=1), 1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_packed_step_matches_optax_on_stored_layout(optimizer):
    values = {"model": {"stages": 2, "frozen_stages": 1}, "train.optimizer": optimizer}
    trainer = StepHarness(values | {"train.trunk_rate": 0.5, "train.learning_rate": 1e-4}, "gpu")
    batch = trainer.make_batch(PERSON_COUNTS, 4)

    @functools.partial(jax.pmap, axis_name=parallel.AXIS, in_axes=(None, 0), out_axes=None)
    def run_reference_step(state, batch):
        _, gradients, stats = compute_local_gradients(
            trainer.model, compute_per_person_loss, state.variables, batch
        )
        params = state.variables["params"]
        updates, moments = trainer.optimizer.update(gradients, state.training["optimizer"], params)
        variables = {"params": optax.apply_updates(params, updates), "batch_stats": stats}
        return variables, moments, optax.tree.norm(gradients)

    expected = run_reference_step(trainer.make_state(), jax.tree.map(lambda x: x[None], batch))
    state, metrics = trainer.run_step(batch, devices=1)
    actual = state.variables, state.training["optimizer"], metrics.gradient_norm
    assert_trees_close(actual, expected, 1e-5)


def test_gpu_layout_packs_vectors_and_transposes_kernels_losslessly():
    trainer = StepHarness({"train.optimizer": "adamw"}, "gpu")
    rng = np.random.default_rng(0)
    state = jax.tree.map(lambda x: rng.normal(0, 9, x.shape).astype(x.dtype), trainer.make_state())
    packed = trainer.layout.pack_state(state)
    stem = packed.variables["params"]["features"]["scene_trunk"]["stem"]
    assert stem["conv"]["kernel"].shape == (4, 7, 7, 3)
    assert sum(x.ndim == 1 for x in jax.tree.leaves(packed.variables)) == 3  # new, trunk, stats
    assert_trees_close(trainer.layout.unpack_state(packed), state, 0)


def test_trunks_share_batch_norm_all_reduces():
    def count_all_reduces(cues, event):
        trainer = StepHarness({"model": {"cues": cues, "event": event}})
        shards = parallel.shard_batch(trainer.make_batch([4, 2, 3, 1], 4))
        lowered = trainer.step.lower(trainer.layout.pack_state(trainer.make_state()), shards)
        return lowered.as_text().count("stablehlo.all_reduce")

    one_trunk = count_all_reduces(("interior",), "none")
    assert count_all_reduces(("interior", "exterior"), "prior") == one_trunk > 10


def test_step_donates_state_buffers(trainer):
    state = parallel.replicate_tree(trainer.layout.pack_state(trainer.make_state()))
    trainer.step(state, parallel.shard_batch(trainer.make_batch([4, 2, 3, 1], 4)))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))


def test_non_finite_step_leaves_state_unchanged(trainer):
    batch = trainer.make_batch([4, 2, 3, 1], 4)
    state_before, _ = trainer.run_step(batch, devices=4)
    layer = state_before.variables["params"]["features"]["person_dense"]
    layer["kernel"] = layer["kernel"] * 1e30
    state_after, metrics = trainer.run_step(batch, devices=4, state=state_before)
    assert not metrics.is_finite
    assert_trees_close(state_after, state_before, 0)


@pytest.mark.parametrize("batch_norm", ["live", "frozen"])
def test_step_updates_only_unfrozen_variables(batch_norm):
    trainer = StepHarness({"model": {"stages": 2, "frozen_stages": 1, "batch_norm": batch_norm}})
    state, _ = trainer.run_step(trainer.make_batch(PERSON_COUNTS, 4), devices=1)
    before = flatten_dict(trainer.variables, sep="/")
    for name, value in flatten_dict(state.variables, sep="/").items():
        is_frozen = "/stem/" in name or "/stage1_" in name
        is_frozen |= batch_norm == "frozen" and name.startswith("batch_stats/features")
        assert np.array_equal(value, before[name]) == is_frozen, name


def test_trunk_rate_scales_only_trunk_updates():
    config = make_tiny_config({"train.trunk_rate": 0.25, "train.optimizer": "adamw"})
    role = build_training_model(config).get_parameter_role
    optimizer = build_optimizer(config.train, lambda step: 1.0, role)
    params = {"features": {"scene_trunk": {"stem": np.ones(1)}, "event_conv": np.ones(1)}}
    updates = optimizer.update(params, optimizer.init(params), params)[0]["features"]
    assert updates["event_conv"] == pytest.approx(-1, abs=1e-2)
    assert updates["scene_trunk"]["stem"] == pytest.approx(updates["event_conv"] / 4)


def test_dropout_preserves_mean_and_uses_per_person_seed():
    dropped = drop_channels(jnp.ones((3, 2, 4000)), 0.8, jnp.array([5, 6, 5], jnp.uint32))
    assert np.mean(dropped == 0) == pytest.approx(0.8, abs=0.02)
    assert np.mean(dropped) == pytest.approx(1, abs=0.1)
    assert (dropped[0] == dropped[2, 0][None]).all()
    assert (dropped[0] != dropped[1]).any()


def test_bfloat16_step_keeps_float32_variables(trainer):
    bfloat16_trainer = StepHarness(
        {"model": trainer.config.model.to_dict() | {"dtype": "bfloat16"}}
    )
    batch = trainer.make_batch([4, 2, 3, 1], 4)
    state, metrics = bfloat16_trainer.run_step(batch, devices=1)
    float32_loss = trainer.run_step(batch, devices=1)[1].loss
    assert 0 < abs(metrics.loss - float32_loss) < 0.05
    assert {leaf.dtype for leaf in jax.tree.leaves(state.variables)} == {np.dtype("float32")}


def test_sgd_optimizer_and_schedule_match_torch():
    torch = pytest.importorskip("torch")
    config = make_tiny_config({"train.halving_epochs": 2, "train.weight_decay": 0.1}).train
    optimizer = build_optimizer(config, build_schedule(config, image_count=6), lambda path: "new")
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=5).astype(np.float32)}
    state = optimizer.init(params)
    weight = torch.tensor(params["w"], requires_grad=True)
    sgd = torch.optim.SGD([weight], 2e-3, momentum=0.5, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(sgd, step_size=4, gamma=0.5)  # 2 steps per epoch
    for gradient in rng.normal(0, 10, (10, 5)).astype(np.float32):
        updates, state = optimizer.update({"w": gradient}, state, params)
        params = optax.apply_updates(params, updates)
        weight.grad = torch.tensor(gradient)
        sgd.step()
        scheduler.step()
    np.testing.assert_allclose(params["w"], weight.detach(), atol=1e-6)
    assert count_total_steps(config, image_count=6) == 400


class DropoutWithPenalty(nn.Module):
    rate: float
    penalty: float

    @nn.compact
    def __call__(self, people, event, mask, train=False):
        gain = self.param("gain", nn.initializers.ones, ())
        self.sow("losses", "penalty", self.penalty * gain**2)
        return nn.Dropout(self.rate, deterministic=not train)(people)


def test_step_adds_sown_loss_once_and_resamples_dropout():
    def compute_two_losses(rate, penalty):
        trainer = StepHarness(
            {"model.own_relation": DropoutWithPenalty(rate, penalty), "train.learning_rate": 1e-9}
        )
        batch = trainer.make_batch([4, 2, 3, 0], 4)
        state, first = trainer.run_step(batch, devices=4)
        return first.loss, trainer.run_step(batch, devices=4, state=state)[1].loss

    baseline_loss, _ = compute_two_losses(0.0, 0.0)
    assert compute_two_losses(0.0, 3.0) == pytest.approx(
        (baseline_loss + 3, baseline_loss + 3), abs=1e-4
    )
    first, second = compute_two_losses(0.5, 0.0)
    assert abs(first - second) > 1e-3
