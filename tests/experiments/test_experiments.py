"""Tests `compare` and `ablate`."""

import json
import shutil
import statistics

import pytest
from helpers import make_tiny_config, write_scenes
from PIL import Image

from point_jax import UserError
from point_jax.config import default_config, overridden, validate_config
from point_jax.experiments import ablation
from point_jax.experiments.comparison import compare_methods
from point_jax.experiments.methods import list_baselines
from point_jax.experiments.studies import STUDIES, select_studies
from point_jax.experiments.sweeps import build_sweep
from point_jax.rankers.fitted.features import FeatureExtractor
from point_jax.scoring.evaluator import evaluate

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("offline")]


def run_ablation(config, names, seed_count, directory):
    return ablation.run_studies(config, select_studies(names, config), seed_count, directory)


def test_compare_scores_every_method_and_model(run_config, finished_run, tmp_path, monkeypatch):
    prepared_names, original_prepare = [], FeatureExtractor._prepare_image
    monkeypatch.setattr(
        FeatureExtractor,
        "_prepare_image",
        lambda self, record: (
            (self.weights and prepared_names.append(record.name)) or original_prepare(self, record)
        ),
    )
    model = shutil.copytree(finished_run, tmp_path / "$a|<b>$")
    markdown = compare_methods(run_config, directory := tmp_path / "out", [str(model)])

    # Deep features are extracted once per image.
    assert len(prepared_names) == len(set(prepared_names)) == 15
    results = json.loads((directory / "results.json").read_text())
    assert list(results) == [
        *(method for method in list_baselines() if method != "max_pedestrian"),
        model.name,
    ]
    for name in ("max_confidence", "max_face"):
        assert list(results[name]) == ["skipped"]
        assert "--detector=FILE" in results.pop(name)["skipped"]
    assert "needs clips" in results.pop("ramanathan")["skipped"]
    for name, result in results.items():
        path = next(
            (
                str(candidate)
                for candidate in (directory / name, tmp_path / name)
                if candidate.exists()
            ),
            name,
        )
        assert evaluate(run_config.data.path, model=path).items() <= result.items()
        assert result["images_per_second"] > 0
    assert "personrank: The attention cue is left out" in markdown
    assert r"| \$a\|\<b\>\$ |" in markdown
    assert "## mAP by event" in markdown
    assert (directory / "results.md").read_text() == markdown
    assert all(Image.open(directory / name).width > 800 for name in ("cmc.png", "picks.png"))
    # An earlier output directory is reusable.
    compare_methods(run_config, directory, methods=["max_scale"])


def test_compare_rejects_output_directory_with_unrelated_files(run_config, finished_run, tmp_path):
    (tmp_path / "results.md").write_text("mine")
    for directory in (finished_run, tmp_path):
        with pytest.raises(UserError, match="choose another --output"):
            compare_methods(run_config, directory)
    assert (tmp_path / "results.md").read_text() == "mine"


def test_study_rows_are_valid_and_distinct_configs():
    for study in STUDIES.values():
        configs = [overridden(default_config(), row.changes) for row in study.rows]
        for config in configs:
            validate_config(config)
        assert len(set(map(str, configs))) == len(configs)


def test_ablate_shares_runs_between_studies_and_skips_finished_runs(
    run_config, tmp_path, monkeypatch
):
    train_calls = []

    def record_training(config, directory):
        if (directory / "results.json").exists():
            return json.loads((directory / "results.json").read_text())
        train_calls.append((config.model.event, config.model.pair, config.train.seed))
        directory.mkdir(parents=True)
        scores = dict.fromkeys(("mAP", "rank1", "val_mAP"), 10.0 * len(train_calls))
        (directory / "results.json").write_text(json.dumps(results := scores | {"notes": []}))
        return results

    monkeypatch.setattr(ablation, "train", record_training)
    event_table, _ = run_ablation(run_config, ["event", "pair"], 2, tmp_path)
    assert len(train_calls) == len(set(train_calls)) == 8
    assert f"| no event | 15.0 ± {statistics.stdev([10, 20]):.1f} |" in event_table
    assert "| The paper's mAP on MS | on NCAA |" in event_table
    assert "| 91.2 | 96.0 |" in event_table

    list(run_ablation(overridden(run_config, {"train.log_every": 5}), ["event"], 3, tmp_path))
    assert [seed for *_, seed in train_calls[8:]] == [2, 2, 2]
    list(run_ablation(overridden(run_config, {"train.steps": 9}), ["pair"], 1, tmp_path))
    assert len(train_calls) == 13  # runs with other training settings are not reused
    (table,) = run_ablation(run_config, ["submodules"], 1, tmp_path)
    assert "Skipped r = 16: config.model.submodules is 16; it must divide" in table


def test_ablate_trains_point_and_fits_personrank(small_dataset, tmp_path):
    config = make_tiny_config({"data.path": str(small_dataset), "train.steps": 2})
    list(run_ablation(config, ["relation", "personrank_cues"], 1, tmp_path))
    baseline_row, _ = json.loads((tmp_path / "relation.json").read_text())["rows"]
    run_directory = tmp_path / baseline_row["runs"][0]
    assert json.loads((run_directory / "config.json").read_text())["model"]["modules"] == 0
    assert baseline_row["mAP"]["values"] == [
        json.loads((run_directory / "results.json").read_text())["mAP"]
    ]
    rows = json.loads((tmp_path / "personrank_cues.json").read_text())["rows"]
    assert ["yaw" in row.get("skipped", "") for row in rows] == [False, False, False, True, False]


def test_sweep_trains_cartesian_product_of_settings(run_config, tmp_path, monkeypatch):
    train_calls = []

    def record_training(config, directory):
        train_calls.append((config.train.learning_rate, config.model.cues, directory))
        return dict.fromkeys(("mAP", "rank1", "val_mAP"), 1e4 * config.train.learning_rate) | {
            "notes": []
        }

    monkeypatch.setattr(ablation, "train", record_training)
    flags = ["train.learning_rate=1e-3,3e-4", "model.cues=interior,(interior,location)"]
    (table,) = ablation.run_studies(run_config, build_sweep(flags, run_config), 1, tmp_path)
    cues = [("interior",), ("interior", "location")]
    assert [call[:2] for call in train_calls] == [
        (rate, cue_set) for rate in (1e-3, 3e-4) for cue_set in cues
    ]
    assert len({directory for *_, directory in train_calls}) == 4
    assert "| train.learning_rate = 0.0003, model.cues = interior | 3.0 | 3.0 | 3.0 |" in table
    assert "paper" not in table


def test_sweep_does_not_split_values_at_bracketed_commas(run_config, tmp_path):
    write_scenes(tmp_path, 3)
    config = overridden(run_config, {"data.path": str(tmp_path / "boxes.csv")})
    (study,) = build_sweep([r"data.group_pattern=/\d{1,2},^(a|b),c"], config).values()
    patterns = [row.changes["data.group_pattern"] for row in study.rows]
    assert patterns == [r"/\d{1,2}", "^(a|b)", "c"]
