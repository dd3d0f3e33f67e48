"""Ramanathan et al.'s model (CVPR 2016), which finds a clip's key actor from its event alone.

    h_f[t]   = BLSTM over the frames' features
    h_p[t,i] = BLSTM over the features of track i, with weights that all tracks share
    γ[t,i]   = softmax over i of MLP(h_f[t], h_p[t,i], h_e[t−1]) / τ        the importance
    h_e[t]   = LSTM(h_e[t−1], [h_f[t], Σ_i γ[t,i] · h_p[t,i]])
    loss     = a squared hinge on each frame's event scores, W · h_e[t]

The details are reconstructed. A track's LSTM skips the frames in which it is not visible.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from point_jax.models.layers import HIGHEST_PRECISION, apply_dense, make_torch_initializer

TEMPERATURE = 0.25

# The cell state and the hidden state.
LstmState = tuple[Float[Array, "*batch width"], Float[Array, "*batch width"]]


class KeyActorOutput(NamedTuple):
    """The logits of γ, which are meaningless for padding, and the score of each event."""

    importance: Float[Array, "clips frames tracks"]
    event_scores: Float[Array, "clips frames events"]


def apply_lstm_cell(
    state: LstmState,
    gates: Float[Array, "*batch four_widths"],
    kernel: Float[Array, "width four_widths"],
    is_valid: Bool[Array, "*batch"],
) -> LstmState:
    """Advances the LSTM one step, given the input's term of `gates`. Padding retains `state`."""
    cell, hidden = state
    gates += jnp.matmul(hidden, kernel, precision=HIGHEST_PRECISION)
    input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=-1)
    new_cell = nn.sigmoid(forget_gate) * cell + nn.sigmoid(input_gate) * jnp.tanh(candidate)
    new_hidden = nn.sigmoid(output_gate) * jnp.tanh(new_cell)
    valid = is_valid[..., None]
    return jnp.where(valid, new_cell, cell), jnp.where(valid, new_hidden, hidden)


class Blstm(nn.Module):
    """A bidirectional LSTM with a mask. Flax's takes lengths, which cannot express gaps."""

    width: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "frames *batch inputs"], mask: Bool[Array, "frames *batch"]
    ) -> Float[Array, "frames *batch two_widths"]:
        def run_direction(name: str, reverse: bool) -> Array:
            initializer = make_torch_initializer(self.width)
            kernel = self.param(name, initializer, (self.width, 4 * self.width))

            def scan_step(state: LstmState, inputs: tuple[Array, Array]) -> tuple[LstmState, Array]:
                state = apply_lstm_cell(state, inputs[0], kernel, inputs[1])
                return state, state[1]

            gates = apply_dense(jnp.where(mask[..., None], x, 0), 4 * self.width, f"{name}_input")
            zeros = jnp.zeros((*mask.shape[1:], self.width))
            return jax.lax.scan(scan_step, (zeros, zeros), (gates, mask), reverse=reverse)[1]

        outputs = [run_direction("forward", False), run_direction("backward", True)]
        return jnp.concatenate(outputs, axis=-1)


class KeyActor(nn.Module):
    """Classifies the event by attending to one track in each frame.

    Attributes:
        event_count: The number of event classes.
        width: The size of the hidden states.
    """

    event_count: int
    width: int

    @nn.compact
    def __call__(
        self,
        scenes: Float[Array, "clips frames scene"],
        people: Float[Array, "clips frames tracks person"],
        mask: Bool[Array, "clips frames tracks"],
    ) -> KeyActorOutput:
        """`mask` marks the visible tracks. A frame without any is padding."""
        width = self.width
        scenes, people, mask = (x.swapaxes(0, 1) for x in (scenes, people, mask))
        has_people = mask.any(axis=-1)
        scenes = nn.relu(apply_dense(jnp.where(has_people[..., None], scenes, 0), width, "scene"))
        people = nn.relu(apply_dense(jnp.where(mask[..., None], people, 0), width, "person"))
        h_f = Blstm(width, name="frames")(scenes, has_people)
        h_p = Blstm(width, name="tracks")(people, mask)

        # What does not depend on h_e is computed for all frames at once.
        track_keys = apply_dense(h_p, width, "track_key")
        keys = track_keys + apply_dense(h_f, width, "frame_key")[:, :, None]
        frame_gates = apply_dense(h_f, 4 * width, "event_input")
        init = make_torch_initializer(width)
        query = self.param("query", init, (width, width))
        attention_vector = self.param("judge", init, (width,))
        attended = self.param("attended", init, (2 * width, 4 * width))
        recurrent = self.param("recurrent", init, (width, 4 * width))

        def scan_step(state: LstmState, inputs: Any) -> tuple[LstmState, Any]:
            keys, gates, h_p, is_visible = inputs
            projected_state = jnp.matmul(state[1], query, precision=HIGHEST_PRECISION)
            hidden = jnp.tanh(keys + projected_state[:, None])
            logits = jnp.matmul(hidden, attention_vector, precision=HIGHEST_PRECISION) / TEMPERATURE
            gamma = nn.softmax(logits, where=is_visible)
            gates += jnp.einsum("ci,cih,hg->cg", gamma, h_p, attended, precision=HIGHEST_PRECISION)
            state = apply_lstm_cell(state, gates, recurrent, is_visible.any(axis=-1))
            return state, (logits, state[1])

        zeros = jnp.zeros((mask.shape[1], width))
        _, (logits, h_e) = jax.lax.scan(scan_step, (zeros, zeros), (keys, frame_gates, h_p, mask))
        event_scores = apply_dense(h_e, self.event_count, "events")
        return KeyActorOutput(logits.swapaxes(0, 1), event_scores.swapaxes(0, 1))


def compute_squared_hinge(
    scores: Float[Array, "clips frames events"], is_event: Bool[Array, "clips frames events"]
) -> Float[Array, ""]:
    """Returns the mean of Σ_k max(0, 1 − y_k · score_k)² over the frames that have an event."""
    losses = jnp.square(nn.relu(1 - jnp.where(is_event, scores, -scores))).sum(axis=-1)
    has_event = is_event.any(axis=-1)
    return losses.sum(where=has_event) / jnp.maximum(has_event.sum(), 1)
