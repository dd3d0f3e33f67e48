"""Turns `--sweep=SETTING=A,B` into a study with a row for each value."""

import difflib
import itertools
import re
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.errors import UserError
from point_jax.config import READING_SETTINGS, SETTINGS, TRAINING_ONLY_SETTINGS, overridden
from point_jax.config.unused import find_unused_settings
from point_jax.experiments.methods import find_settings_unused_by
from point_jax.experiments.studies import Row, Study

_VALUE = re.compile(r"(?:\(.*?\)|\[.*?\]|\{.*?\}|[^,])+")  # commas in brackets do not split


def build_sweep(flags: Sequence[str], config: ConfigDict, seed_count: int = 1) -> dict[str, Study]:
    """Returns one study, by its name, of every combination of the values. No flags give none."""
    if not flags:
        return {}
    axes = dict(map(_parse_axis, flags))
    if len(axes) < len(flags):
        raise UserError("A setting is swept twice; give all its values to one --sweep.")
    if "train.seed" in axes and seed_count > 1:
        raise UserError("Rows with several seeds each would share their runs; add --seeds=1.")
    rows = []
    for values in itertools.product(*axes.values()):
        changes = dict(zip(axes, values, strict=True))
        label = ", ".join(f"{name} = {_format_value(value)}" for name, value in changes.items())
        if "train.epochs" in changes:
            changes.setdefault("train.steps", None)
        rows.append(Row(label, changes))
    method = "personrank" if any(name.startswith("personrank.") for name in axes) else "point"
    for name in axes:
        _reject_if_unused(name, rows, config, method)
    return {f"sweep-{'-'.join(axes)}": Study(f"A sweep of {' and '.join(axes)}", rows, method)}


def _format_value(value: Any) -> str:
    return " + ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _parse_axis(flag: str) -> tuple[str, list[Any]]:
    name, _, text = flag.removeprefix("config.").partition("=")
    if name not in SETTINGS or SETTINGS[name].is_custom_code:
        suggestions = difflib.get_close_matches(name, SETTINGS, n=1)
        is_misspelled = suggestions and name not in SETTINGS
        hint = f"did you mean {suggestions[0]}?" if is_misspelled else "see --help."
        raise UserError(f"--sweep: {name} is not a setting that takes a flag; {hint}")
    values = [SETTINGS[name].parse_value(name, word.strip()) for word in _VALUE.findall(text)]
    if not values:
        raise UserError(f"--sweep gives {name} no values; write --sweep={name}=A,B.")
    return name, list(dict.fromkeys(values))


def _reject_if_unused(name: str, rows: Sequence[Row], config: ConfigDict, method: str) -> None:
    by_row = [find_unused_settings(overridden(config, row.changes)).get(name) for row in rows]
    reason = find_settings_unused_by([method]).get(name) or (all(by_row) and by_row[0])
    if not SETTINGS[name].affects_result and name != "data.path":
        reason = "it does not affect the result"
    section, key = name.split(".")
    if config.train.init_from and section == "model" and key not in TRAINING_ONLY_SETTINGS:
        reason = "train.init_from fixes the architecture"
    if name in READING_SETTINGS:
        reason = reason or _get_unused_data_reason(key, rows, config)
    if reason:
        raise UserError(f"--sweep={name} would do nothing, as {reason}.")


def _get_unused_data_reason(option: str, rows: Sequence[Row], config: ConfigDict) -> str | None:
    from data_pipelines.datasets.opening import find_unused_options  # late, as it imports TFDS

    sections = [overridden(config, row.changes).data for row in rows]
    reasons = [find_unused_options(data.path, data).get(option) for data in sections]
    return reasons[0] if all(reasons) else None
