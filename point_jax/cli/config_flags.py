"""The flag `--config`, and the `--config.section.name` flags that override its settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from absl import flags
from ml_collections import ConfigDict

from data_pipelines.errors import UserError
from point_jax.config import READING_SETTINGS, SETTINGS, default_config, overridden, validate_config
from point_jax.config.unused import find_unused_settings
from point_jax.configs import read_config

_GROUP = "Settings, with the defaults that apply where the config file sets nothing"


class ConfigFlags:
    """Defines --config, and a flag for each setting whose name starts with one of `sections`."""

    def __init__(self, flag_values: flags.FlagValues, sections: Sequence[str]) -> None:
        help_text = "A config file, such as configs/demo.py, or a shipped one's name, such as demo."
        command_group = next(iter(flag_values.flags_by_module_dict()))  # for --help
        self._file = flags.DEFINE_string(
            "config", None, help_text, flag_values, module_name=command_group
        )
        self._flags = {}
        self._changed: list[str] = []
        for name, setting in SETTINGS.items():
            if name.startswith(tuple(sections)) and not setting.is_custom_code:
                help_text = f"{setting.help} It is {setting.expected}."
                help_text = help_text.removesuffix(" It is a string.")
                self._flags[name] = flags.DEFINE_string(
                    f"config.{name}",
                    _format_default(setting.default),
                    help_text,
                    flag_values,
                    module_name=_GROUP,
                )

    def get_overrides(self) -> dict[str, Any]:
        """Returns the settings that the command line gives."""
        texts = {name: flag.value for name, flag in self._flags.items() if flag.present}
        return {name: SETTINGS[name].parse_value(name, text) for name, text in texts.items()}

    def build_config(self, get_default: Callable[[], ConfigDict] = default_config) -> ConfigDict:
        """Returns the config of --config, or else `get_default()`, with the overrides applied."""
        base = read_config(self._file.value) if self._file.value else get_default()
        overrides = self.get_overrides()
        self._changed = [name for name, value in overrides.items() if value != base[name]]
        if "train.epochs" in overrides:
            self._changed.append("train.epochs")
            overrides.setdefault("train.steps", None)
        config = overridden(base, overrides)
        validate_config(config)
        if not config.train.init_from:  # otherwise the architecture is not known yet
            self.reject_unused(find_unused_settings(config))
        return config

    def reject_unused(self, unused: Mapping[str, str]) -> None:
        """Raises `UserError` if a flag changes a key of `unused`, whose values are reasons."""
        for name in self._changed:
            if name in unused:
                raise UserError(f"--config.{name} would do nothing, as {unused[name]}; remove it.")

    def reject_unused_for_data(self, data: str, config: ConfigDict) -> None:
        """Raises `UserError` if a flag changes a reading option that cannot apply to `data`."""
        if set(self._changed) & set(READING_SETTINGS):
            from data_pipelines.datasets.opening import find_unused_options  # late: it imports TFDS

            unused = find_unused_options(data, config.data)
            self.reject_unused({f"data.{name}": reason for name, reason in unused.items()})


def _format_default(default: Any) -> str | None:
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return None if default is None else str(default)
