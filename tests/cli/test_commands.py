"""End-to-end tests of the command-line interface."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from command_server import run_command
from helpers import write_scenes, write_tiny_config

import point_jax
from point_jax.config import SETTINGS, validate_config
from point_jax.configs import read_config

pytestmark = pytest.mark.slow


ROOT = Path(__file__).parents[2]
DEMO_FLAG = f"--config={ROOT}/configs/demo.py"


def test_demo_reaches_target_map_and_evaluate_reproduces_it(tmp_path):
    train_process = run_command("train", "--config=demo", "--config.train.steps=200", cwd=tmp_path)
    assert train_process.returncode == 0, train_process.stderr
    results = json.loads((tmp_path / "runs/demo/results.json").read_text())
    assert results["mAP"] >= 90
    assert results["synthetic"]
    assert "synthetic" in train_process.stdout
    assert re.search(r"^Step 50 of 200: loss [\d.]+, \S+ images/s$", train_process.stderr, re.M)
    assert "%|" not in train_process.stderr  # no progress bar when stderr is a pipe
    assert (tmp_path / "runs/demo/ranked.png").exists()

    assert list(Path(os.environ["XDG_CACHE_HOME"]).glob("point_jax/compiled/*"))
    assert "Using 1 × cpu." in train_process.stderr
    evaluate_process = run_command(
        "evaluate", "--model=runs/demo", "--data=scenes", "--output=s.json", cwd=tmp_path
    )
    assert evaluate_process.stdout == train_process.stdout, evaluate_process.stderr
    assert json.loads((tmp_path / "s.json").read_text()).items() <= results.items()

    # Using a model trained on synthetic data with another dataset must give a warning.
    write_scenes(tmp_path, 3, splits=True)
    model = "--model=runs/demo"
    for command in (
        ["predict", "--boxes=boxes.csv", "--output=o", "--report=r"],
        ["evaluate", "--data=boxes.csv", "--split=val"],
    ):
        assert "synthetic scenes" in run_command(*command, model, cwd=tmp_path).stderr
    assert "synthetic scenes" in (tmp_path / "r/data.js").read_text()
    with pytest.warns(UserWarning, match="synthetic scenes"):
        point_jax.load(tmp_path / "runs/demo")


def test_epochs_flag_overrides_config_steps(small_dataset, tmp_path):
    file = write_tiny_config(tmp_path, {"data.path": str(small_dataset), "train.steps": 500})
    process = run_command("train", f"--config={file}", "--config.train.epochs=1", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert json.loads((tmp_path / "runs/tiny/results.json").read_text())["steps"] == 3  # 7 images
    flags = ["--config.train.init_from=runs/tiny", "--config.model.width=16", "--workdir=tuned"]
    process = run_command("train", f"--config={file}", *flags, cwd=tmp_path)
    assert "sets it to 8" in process.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", DEMO_FLAG, "--workdir=loop"],
        ["predict", "--model=max_scale", "--output=loop", "a.jpg"],
        ["predict", "--model=max_scale", "--output=o", "--report=loop/report", "a.jpg"],
        ["evaluate", "--model=max_scale", "--data=scenes", "--output=loop"],
        ["compare", "--data=scenes", "--output=loop"],
    ],
    ids=lambda arguments: f"{arguments[0]} {arguments[-2][:8]}",
)
def test_commands_reject_output_path_with_symlink_cycle(arguments, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    result = run_command(*arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert "cycle of symbolic links" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", DEMO_FLAG, "--config.train.stpes=3"], "Did you mean: config.train.steps"),
        (["train", DEMO_FLAG, "--config.train.steps=0"], "config.train.steps is '0'"),
        (["train", DEMO_FLAG, "--config.train.steps=many"], "config.train.steps is 'many'"),
        (["train", DEMO_FLAG, "--config.train.batch_size=2.5"], "config.train.batch_size is '2.5'"),
        (
            ["train", DEMO_FLAG, "--config.train.learning_rate=-1"],
            "config.train.learning_rate is '-1'",
        ),
        (["train", DEMO_FLAG, "--config.model.submodules=7"], "must divide model.width"),
        (["ablate", DEMO_FLAG, "--sweep=train.rate=1"], "did you mean train."),
        (["ablate", DEMO_FLAG, "--sweep=train.momentum=0.1,0.9"], "would do nothing"),
        (["ablate", DEMO_FLAG, "--sweep=train.steps=1,many"], "config.train.steps is 'many'"),
        (["ablate", DEMO_FLAG, "--sweep=train.seed=1,2"], "add --seeds=1"),
        (["ablate", DEMO_FLAG, "--sweep=data.split_seed=1,2"], "split_seed would do nothing"),
        (["export", "--model=max_scale", "--output=o"], "has no weights"),
        (["train", DEMO_FLAG, "--config.model.person_widths=1,2,3"], "hold two widths"),
        (
            ["train", DEMO_FLAG, "--config.train.momentum=0.9"],
            "do nothing, as train.optimizer is adamw",
        ),
        (
            ["train", DEMO_FLAG, "--config.train.epochs=2", "--config.train.steps=3"],
            "epochs would do",
        ),
        (["train", "--config=fast", "--config.model.patch_size=64"], "have no patches"),
        (["prepare", "--data=scenes", "--config.data.split_seed=1"], "split_seed would do nothing"),
        (["compare", "--data=scenes", "--methods=vip", "--config.personrank.alpha=.5"], "of vip"),
        (["ablate", DEMO_FLAG, "--study=event", "--config.model.event=link"], "every row sets it"),
        (["train", DEMO_FLAG, "--wrkdir=x"], "wrkdir"),
        (["train", "--config=missing.py"], "no config file missing.py"),
        (["train"], "This command needs --config. A config file"),
        (["train", f"--config={ROOT}/configs/ncaa.py"], "no dataset at data/ncaa"),
        (["train", DEMO_FLAG, "--config.model.cues=interior,hair"], "one or more of interior"),
        (["train", DEMO_FLAG, "--process_id=1"], "Give --coordinator"),
        (["ablate", DEMO_FLAG, "--study=cue"], "no study 'cue'"),
        (["compare", "--data=scenes", "--methods=vips"], "no method 'vips'"),
        (["predict", "--model=personrank", "--output=o", "a.jpg"], "must be fitted first"),
        (["predict", "--model=max_scale", "--output=o", "--shard=3/2", "a.jpg"], "write i/n"),
        (["convert", "--checkpoint=a.pkl", "--output=o"], "--box_kind"),
        (["prepare", "--data=a.csv"], "no dataset at a.csv"),
        (["evaluate", "--data=scenes"], "either --model or --predictions"),
        (["evaluate", "--data=scenes", "--model=missing"], "missing is not a model"),
    ],
)
def test_commands_report_usage_errors_without_traceback(arguments, message, tmp_path):
    result = run_command(*arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_train_help_omits_library_flags():
    flag_names = re.findall(
        r"^  --([^:]+):", text := run_command("train", "--help").stdout, re.MULTILINE
    )
    assert re.search(r"learning_rate:[^(]*\(default: '0.002'\)", text)
    assert set(flag_names) == {"config", "workdir", "coordinator", "processes", "process_id"} | {
        f"config.{name}"
        for name, setting in SETTINGS.items()
        if not (setting.is_custom_code or name.startswith("personrank"))
    }


@pytest.mark.parametrize(("name", "epochs"), [("ncaa", 200), ("ms", 700)])
def test_paper_configs_match_published_hyperparameters(name, epochs):
    config = read_config(ROOT / "configs" / f"{name}.py")
    validate_config(config)
    train, model = config.train, config.model
    assert (train.epochs, train.batch_size, config.data.people) == (epochs, 3, 8)
    assert (train.learning_rate, train.momentum, train.weight_decay) == (2e-3, 0.5, 5e-4)
    assert (model.trunk, model.submodules, model.modules) == ("resnet50", 4, 1)


def test_entry_point_dispatches_to_every_subcommand():
    def run_entry_point(*arguments):
        command = [sys.executable, "-m", "point_jax", *arguments]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        return process.returncode, process.stdout + process.stderr

    assert run_entry_point("--version") == (0, f"point-jax {point_jax.__version__}\n")
    subcommands = {
        file.stem for file in ROOT.glob("point_jax/*.py") if "def main(" in file.read_text()
    }
    assert set(re.findall(r"^  (\w+) ", run_entry_point("--help")[1], re.M)) == subcommands - {
        "__main__"
    }
    assert run_entry_point("export", "--help") == (0, run_command("export", "--help").stdout)
    exit_code, message = run_entry_point("rank")
    assert (exit_code, "choose from predict" in message) == (1, True)


def test_read_config_resolves_shipped_path_outside_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_config("configs/ncaa.py") == read_config(ROOT / "configs/ncaa.py")


def test_help_does_not_import_jax():
    code = "import sys, point_jax.__main__ as main; main.format_overview(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "point_jax.ablate" in modules
    assert "jax" not in modules
