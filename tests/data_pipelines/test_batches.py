import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_trees_close, build_training_model, make_tiny_config

from data_pipelines.datasets.batches import (
    ShardOptions,
    build_training_batches,
    prefetch_batches,
    sample_people,
)
from data_pipelines.datasets.opening import open_dataset
from data_pipelines.frames import FrameTransform, compute_box_geometry
from data_pipelines.inputs import Inputs
from data_pipelines.packing import pack_chunks, to_slots
from data_pipelines.patches import PatchTransform


@pytest.fixture(scope="module")
def split(small_dataset):
    return open_dataset(str(small_dataset)).get_split("train")


def make_batches(split, seed=0, devices=1, transform=None):
    transform = transform or PatchTransform(16, "body")
    return build_training_batches(
        split, transform, batch_size=3, person_count=8, seed=seed, shard=ShardOptions(devices)
    )


def test_sample_people_selects_one_important_person_without_replacement():
    labels, rng = np.arange(12) < 2, np.random.default_rng(0)
    samples = np.array([sample_people(labels, 8, rng) for _ in range(100)])
    assert (labels[samples].sum(axis=1) == 1).all()
    assert {len(set(sample)) for sample in samples} == {8}
    assert set(samples.ravel()) == set(range(12))
    assert sorted(sample_people(np.array([False, True]), 8, rng)) == [0, 1]


def test_training_batches_are_padded_and_masked(split):
    batch = make_batches(split, devices=4)[0]
    assert batch.people["interior"].shape == (4, 8, 16, 16, 3)
    assert batch.people["interior"].dtype == batch.images["scene"].dtype == np.uint8
    assert batch.labels.sum(axis=1).tolist() == [1, 1, 1, 0]
    np.testing.assert_array_equal(batch.people["interior"].any(axis=(2, 3, 4)), batch.mask)


def test_training_batches_include_all_people_when_limit_is_zero(split):
    batch = build_training_batches(
        split, PatchTransform(16, "body"), batch_size=7, person_count=0, seed=0
    )[0]
    assert sorted(batch.mask.sum(axis=1)) == sorted(len(record.boxes) for record in split)
    assert batch.mask[:, -1].any()


@pytest.mark.parametrize("workers", [0, 2])
def test_training_batches_depend_only_on_seed_and_step(split, workers):
    with prefetch_batches(make_batches(split)[4:9], workers, lambda batch: batch) as iterator:
        resumed = list(iterator)
    assert_trees_close(resumed, [make_batches(split)[step] for step in range(4, 9)], 0)
    assert not np.array_equal(
        make_batches(split, seed=1)[4].people["cells"], resumed[0].people["cells"]
    )


def test_training_batches_reshuffle_all_images_each_epoch(split):
    def compute_image_id(pixels, boxes, rng):
        return Inputs({"id": np.array(pixels.sum())}, {"boxes": boxes})

    compute_image_id.scale_needed = lambda *_: 1
    dataset = make_batches(split, transform=compute_image_id)
    epochs = np.concatenate([dataset[step].images["id"] for step in range(7)]).reshape(3, 7)
    assert [len(set(epoch)) for epoch in epochs] == [7, 7, 7]
    assert len({tuple(epoch) for epoch in epochs}) == 3


@pytest.mark.parametrize("slots", [1, 5, 32])
def test_packing_includes_every_person_once(slots):
    allowed_shapes = build_training_model(make_tiny_config()).features.list_chunk_shapes(slots)
    counts = [*np.random.default_rng(slots).integers(1, 20, 60), 1000, 1, 1, 1, 1, 1, 1]
    keyed_inputs = [
        (image_id, Inputs({"photo": np.array(image_id)}, {"person": np.arange(count)}))
        for image_id, count in enumerate(counts)
    ]
    packed_pairs, shapes = [], set()
    for chunk in pack_chunks(keyed_inputs, allowed_shapes[-1]):
        arrays = to_slots([chunk], allowed_shapes, device_count=2)
        valid_mask = arrays.person_mask[0]
        image_ids = arrays.images["photo"][0][arrays.image_index[0][valid_mask]]
        packed_pairs += zip(image_ids, arrays.people["person"][0][valid_mask], strict=True)
        shapes.add((arrays.image_mask.shape[1], len(valid_mask)))
        assert not arrays.person_mask[1].any()
    assert packed_pairs == [
        (image_id, person_index)
        for image_id, count in enumerate(counts)
        for person_index in range(count)
    ]
    assert len(shapes) <= 8
    assert max(people for _, people in shapes) == slots


@pytest.mark.parametrize(
    ("features", "chunk", "passes_per_person"), [("patches", 32, 2), ("one_pass", 8, 0)]
)
@pytest.mark.parametrize("mean_person_count", [2, 8, 30])
def test_packing_keeps_padding_below_ten_percent_of_trunk_cost(
    features, chunk, passes_per_person, mean_person_count
):
    shapes = build_training_model(
        make_tiny_config({"model.features": features})
    ).features.list_chunk_shapes(chunk)
    counts = np.random.default_rng(0).geometric(1 / mean_person_count, 300)
    keyed_inputs = [(None, Inputs({}, {"person": np.arange(count)})) for count in counts]
    chunks = [
        to_slots([chunk], shapes, device_count=1) for chunk in pack_chunks(keyed_inputs, shapes[-1])
    ]
    padded_cost = sum(
        slots.image_mask.size + passes_per_person * slots.person_mask.size for slots in chunks
    )
    assert 0.9 < (len(counts) + passes_per_person * counts.sum()) / padded_cost <= 1


def test_training_batches_compute_geometry_before_sampling_people(split):
    transform = FrameTransform(32, "body")
    batch = build_training_batches(split, transform, batch_size=7, person_count=2, seed=0)[0]
    # The last column is the box height relative to the image's median, which is flip-invariant.
    expected_heights = [
        compute_box_geometry(record.boxes, 256, 192)[record.labels, -1] for record in split
    ]
    sampled_heights = batch.people["geometry"][batch.labels][:, -1]
    np.testing.assert_allclose(
        np.sort(sampled_heights), np.sort(np.concatenate(expected_heights)), atol=1e-4
    )


@pytest.mark.slow
def test_data_pipelines_imports_no_ml_framework():
    code = """
import importlib, pkgutil, sys, data_pipelines
for module in pkgutil.walk_packages(data_pipelines.__path__, "data_pipelines."):
    importlib.import_module(module.name)
watched = {"data_pipelines.inputs", "jax", "point_jax", "tensorflow", "torch"}
print(sorted(watched & set(sys.modules)))
"""
    imported = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert imported == "['data_pipelines.inputs']\n"
