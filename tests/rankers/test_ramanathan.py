"""Tests Ramanathan et al.'s model: parity with a NumPy reference, learning, and `compare`."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from helpers import make_tiny_config
from scipy.special import expit, softmax

from benchmarks import synthetic_clips
from data_pipelines.records import Record
from point_jax import metrics
from point_jax.experiments.comparison import compare_methods
from point_jax.models.key_actor import KeyActor, compute_squared_hinge
from point_jax.rankers.fitted.features import FeatureExtractor, ImageFeatures
from point_jax.rankers.ramanathan import fitting
from point_jax.rankers.ramanathan.ranker import Ramanathan
from point_jax.scoring.evaluator import evaluate

pytestmark = pytest.mark.slow


def compute_reference_outputs(params, scenes, people, is_visible):
    """Returns the attention weights γ and the event scores of one unpadded clip."""

    def apply_dense(x, layer):
        return x @ layer["kernel"] + layer["bias"]

    def apply_lstm_cell(state, gates, kernel):
        i, f, g, o = np.split(gates + state[1] @ kernel, 4)
        cell = expit(f) * state[0] + expit(i) * np.tanh(g)
        return cell, expit(o) * np.tanh(cell)

    def apply_bidirectional_lstm(sequence, layer_params):
        direction_outputs = []
        for name, step in (("forward", 1), ("backward", -1)):
            state, hidden_states = np.zeros((2, len(layer_params[name]))), []
            for x in sequence[::step]:
                state = apply_lstm_cell(
                    state, apply_dense(x, layer_params[f"{name}_input"]), layer_params[name]
                )
                hidden_states.append(state[1])
            direction_outputs.append(hidden_states[::step])
        return np.hstack(direction_outputs)

    h_f = apply_bidirectional_lstm(
        np.maximum(apply_dense(scenes, params["scene"]), 0), params["frames"]
    )
    h_p = np.zeros((*is_visible.shape, h_f.shape[1]))
    for i, track_mask in enumerate(is_visible.T):
        h_p[track_mask, i] = apply_bidirectional_lstm(
            np.maximum(apply_dense(people[track_mask, i], params["person"]), 0), params["tracks"]
        )
    state, gammas, scores = np.zeros((2, len(params["query"]))), [], []
    for t, frame_mask in enumerate(is_visible):
        hidden = apply_dense(h_p[t, frame_mask], params["track_key"]) + apply_dense(
            h_f[t], params["frame_key"]
        )
        gammas.append(
            softmax(np.tanh(hidden + state[1] @ params["query"]) @ params["judge"] / 0.25)
        )
        gates = (
            apply_dense(h_f[t], params["event_input"])
            + gammas[-1] @ h_p[t, frame_mask] @ params["attended"]
        )
        state = apply_lstm_cell(state, gates, params["recurrent"])
        scores.append(apply_dense(state[1], params["events"]))
    return gammas, np.array(scores)


def test_key_actor_matches_reference_equations_and_ignores_padding():
    rng = np.random.default_rng(0)
    scenes, people = rng.normal(size=(3, 6, 4)), rng.normal(size=(3, 6, 5, 7))
    mask = rng.random((3, 6, 5)) < 0.7
    mask[:, :, 0] = mask[:, 0] = True
    lengths = [(6, 5), (4, 3), (1, 2)]
    for clip, (frame_count, track_count) in enumerate(lengths):
        mask[clip, frame_count:] = mask[clip, :, track_count:] = False
    people[~mask] = scenes[~mask.any(axis=-1)] = np.nan
    model = KeyActor(event_count=3, width=8)
    shapes = jax.eval_shape(model.init, jax.random.key(0), scenes, people, mask)
    variables = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("f"), shapes)
    importance, events = jax.jit(model.apply)(variables, scenes, people, mask)

    is_event = (np.arange(3) == np.arange(3)[:, None, None]) & mask.any(axis=-1, keepdims=True)
    hinges = []
    for clip, (frame_count, track_count) in enumerate(lengths):
        valid_region = np.s_[clip, :frame_count, :track_count]
        gammas, scores = compute_reference_outputs(
            variables["params"], scenes[valid_region[:2]], people[valid_region], mask[valid_region]
        )
        np.testing.assert_allclose(events[valid_region[:2]], scores, atol=1e-5)
        for t, gamma in enumerate(gammas):
            np.testing.assert_allclose(
                softmax(importance[clip, t][mask[clip, t]]), gamma, atol=1e-5
            )
        signs = np.where(np.arange(3) == clip, 1, -1)
        hinges += (np.maximum(1 - signs * scores, 0) ** 2).sum(axis=1).tolist()
    assert compute_squared_hinge(events, jax.numpy.asarray(is_event)) == pytest.approx(
        np.mean(hinges), 1e-5
    )


def generate_clip_features(clip_count, rng):
    """Returns the features of synthetic clips' frames, with random appearance vectors."""
    frames = []
    for clip in range(clip_count):
        boxes, actor, event = synthetic_clips.generate_boxes(rng)
        appearance = rng.normal(size=(synthetic_clips.PERSON_COUNT, 8)).astype("f")
        for people in boxes:
            order = rng.permutation(synthetic_clips.PERSON_COUNT)
            record = Record(b"", people[order], labels=order == actor, event=event, group=str(clip))
            deep, scene = {"appearance": appearance[order]}, appearance.mean(axis=0)
            frames.append(ImageFeatures(record, synthetic_clips.FRAME_SIZE, deep=deep, scene=scene))
    return frames


def test_attention_finds_key_actor_without_importance_labels(monkeypatch):
    monkeypatch.setattr(fitting, "WIDTH", 32)
    rng = np.random.default_rng(0)
    train, val, test = (generate_clip_features(clip_count, rng) for clip_count in (400, 24, 40))

    def remove_labels(frames):
        return [
            dataclasses.replace(frame, record=dataclasses.replace(frame.record, labels=None))
            for frame in frames
        ]

    fit = Ramanathan.fit_weights(remove_labels(train), remove_labels(val), None, seed=0)
    ranker = Ramanathan(fit, FeatureExtractor.from_config(make_tiny_config(), "body"))
    ranker.extract_features = iter
    rankings = zip(test, ranker.rank_each(test), strict=True)
    image_results = [
        metrics.evaluate_image(frame.record, ranking.logits) for frame, ranking in rankings
    ]
    assert metrics.summarize_results(image_results)["mAP"] >= 80


def test_compare_fits_ramanathan_on_clips_and_skips_it_on_images(
    tmp_path, small_dataset, monkeypatch
):
    monkeypatch.setattr(fitting, "WIDTH", 8)
    monkeypatch.setattr(fitting, "_MIN_STEPS", 1)

    def run_compare(data_path, name):
        methods = ["max_scale", "ramanathan"]
        compare_methods(
            make_tiny_config({"data.path": str(data_path)}), tmp_path / name, methods=methods
        )
        return json.loads((tmp_path / name / "results.json").read_text())["ramanathan"]

    assert "needs clips" in run_compare(small_dataset, "photos")["skipped"]
    annotation_file = synthetic_clips.write_clips(
        tmp_path / "clips", {"train": 6, "val": 1, "test": 2}
    )
    results = run_compare(annotation_file, "results")
    assert results["images"] == 2 * synthetic_clips.FRAME_COUNT
    assert "reconstructed" in results["notes"][0]

    header, *rows = annotation_file.read_text().splitlines()
    annotation_file.write_text("\n".join([header, *np.random.default_rng(0).permutation(rows)]))
    assert (
        evaluate(str(annotation_file), model=str(tmp_path / "results/ramanathan"))["mAP"]
        == results["mAP"]
    )
