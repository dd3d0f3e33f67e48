"""Generates the API reference, the CLI reference and the table of settings from the code.

python -m docs.generate
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from typing import Any

from absl import flags

from point_jax.__main__ import COMMANDS
from point_jax.config import SETTINGS
from point_jax.runtime.registry import Registry

_DOCS_DIRECTORY = Path(__file__).parent
# The names in each section. A class is followed by the members to document.
_API_SECTIONS = {
    "Ranking": [
        "point_jax.load",
        "point_jax.Ranker rank rank_many rank_video rank_each restore",
        "point_jax.Ranking order ranks focal_point to_dict plot crop crop_box",
        "point_jax.FrameRanking",
        "point_jax.reframing.reframe_video",
        "point_jax.Record",
        "point_jax.UserError",
        "point_jax.PhotoError",
        "point_jax.rankers.point.PointRanker batch relations",
    ],
    "Training and evaluation": [
        "point_jax.config.default_config",
        "point_jax.config.overridden",
        "point_jax.training.run.train",
        "point_jax.scoring.evaluator.evaluate",
    ],
    "Models": [
        "point_jax.models.relation.RelationModule __call__",
        "point_jax.models.trunks.base.Trunk __call__ normalise is_frozen weight_key "
        "pretrained for_ranking for_cpu adapt_to_device from_options",
        "point_jax.models.trunks.base.TrunkOptions",
        "point_jax.models.trunks.resnet.ResNet",
        "point_jax.models.layers.MaskedBatchNorm",
        "point_jax.models.features.Features __call__ transform run_trunk",
        "data_pipelines.inputs.Inputs",
        "data_pipelines.inputs.Slots",
        "data_pipelines.inputs.Batch",
        "data_pipelines.inputs.Transform scale_needed __call__",
        "data_pipelines.patches.PatchTransform",
        "data_pipelines.frames.FrameTransform",
    ],
    "Rankers, detectors and outputs": [
        "point_jax.rankers.rules.Rule scores",
        "point_jax.rankers.fitted.base.FittedRanker fit_weights score_images",
        "point_jax.rankers.fitted.base.FitResult",
        "point_jax.rankers.fitted.features.ImageFeatures",
        "point_jax.rankers.base.RankerContext",
        "point_jax.detectors.base.Detector __call__",
        "data_pipelines.images.size_of",
        "point_jax.predicting.outputs.base.Output write",
        "point_jax.predicting.outputs.base.Results",
    ],
    "Registries": [
        "point_jax.runtime.registry.Registry register",
        "point_jax.models.trunks.base.TRUNKS",
        "point_jax.rankers.base.RANKERS",
        "point_jax.detectors.base.DETECTORS",
        "point_jax.predicting.outputs.base.OUTPUTS",
    ],
}
_DOCSTRING_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Raises|Yields):\n((?:    .*\n?)+)", re.MULTILINE
)
_CLI_INTRODUCTION = """\
`python -m docs.generate` generates this page from the flags.

`point-jax VERB`, `python -m point_jax VERB` and `python -m point_jax.VERB` are equivalent.
`point-jax VERB --help` prints a command's flags, and `point-jax --version` the version, which is
also `point_jax.__version__`. In a checkout set up by `make`, the command is `.venv/bin/point-jax`.
"""


def build_pages() -> dict[Path, str]:
    """Returns the expected content of each generated page."""
    configuration = _DOCS_DIRECTORY / "configuration.md"
    introduction = configuration.read_text().partition("| Name | Default |")[0]
    return {
        _DOCS_DIRECTORY / "api.md": _format_api_page(),
        _DOCS_DIRECTORY / "cli.md": _format_cli_page(),
        configuration: introduction + _format_settings_table(),
    }


def get_public_signature(value: Any) -> inspect.Signature:
    """Returns the signature without annotations, private parameters, or those that Flax adds."""
    hidden_names = ("self", "parent", "name") if hasattr(value, "clone") else ("self",)
    return inspect.Signature(
        [
            parameter.replace(annotation=parameter.empty)
            for name, parameter in inspect.signature(value).parameters.items()
            if name not in hidden_names and not name.startswith("_")
        ]
    )


def _format_settings_table() -> str:
    lines = ["| Name | Default | Meaning | Values |", "|---|---|---|---|"]
    for name, setting in SETTINGS.items():
        lines.append(f"| `{name}` | `{setting.default!r}` | {setting.help} | {setting.expected} |")
    return "\n".join(lines) + "\n"


def _format_cli_page() -> str:
    parts = ["# Commands", _CLI_INTRODUCTION.strip()]
    for command in COMMANDS:
        module = importlib.import_module(f"point_jax.{command}")
        summary, usage, *remarks = (module.__doc__ or "").strip().split("\n\n")
        parts += [f"## {command}", summary, f"```sh\n{usage}\n```", *remarks]
        parts.append(_format_flag_table(module.FLAGS))
    return "\n\n".join(parts) + "\n"


def _format_flag_table(flag_values: flags.FlagValues) -> str:
    lines = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for name in flag_values:
        if not name.startswith("config."):
            flag = flag_values[name]
            default = "" if flag.default in (None, []) else f"`{flag.default_unparsed}`"
            help_text = " ".join(flag.help.split()).replace(".; repeat", ". Repeat")
            help_text = re.sub(r"^<(.*?)>:", lambda m: f"One of {m[1]}.", help_text)
            lines.append(f"| `--{name}` | {default} | {help_text.replace('|', ', ')} |")
    sections = [name.split(".")[1] for name in flag_values if name.startswith("config.")]
    if sections:
        names = ", ".join(f"`{section}`" for section in dict.fromkeys(sections))
        lines.append(f"| `--config.NAME` | | Overrides a [setting](configuration.md) of {names}. |")
    return "\n".join(lines)


def _format_api_page() -> str:
    parts = ["# Python API", "`python -m docs.generate` generates this page from the docstrings."]
    for heading, entries in _API_SECTIONS.items():
        parts.append(f"## {heading}")
        for entry in entries:
            name, *members = entry.split()
            value = pkgutil.resolve_name(name)
            parts += [f"### `{name}{_format_parameters(value)}`", _format_description(value)]
            for member in members:
                method = getattr(value, member)
                parts += [
                    f"#### `{value.__name__}.{member}{_format_parameters(method)}`",
                    _format_description(method),
                ]
    return "\n\n".join(parts) + "\n"


def _format_parameters(value: Any) -> str:
    is_record = dataclasses.is_dataclass(value) and not inspect.isabstract(value)
    if not (inspect.isroutine(value) or is_record):
        return ""
    return str(get_public_signature(value)).replace("<factory>", "…")


def _format_description(value: Any) -> str:
    """Converts a Google-style docstring to Markdown. For a registry, it lists the names."""
    if isinstance(value, Registry):
        return f"Built in: {', '.join(f'`{name}`' for name in sorted(value.load_all()))}."

    def format_section(section: re.Match[str]) -> str:
        items = re.split(r"\n(?=\S)", inspect.cleandoc("\n" + section[2]))
        if section[1] in ("Returns", "Yields"):
            return f"**{section[1]}:** {' '.join(section[2].split())}\n"
        bullets = (re.sub(r"^(\w+):", r"- `\1`:", " ".join(item.split())) for item in items)
        return f"**{section[1]}:**\n\n" + "\n".join(bullets) + "\n"

    return _DOCSTRING_SECTION.sub(format_section, inspect.getdoc(value) or "").strip()


if __name__ == "__main__":
    for file, text in build_pages().items():
        file.write_text(text)
