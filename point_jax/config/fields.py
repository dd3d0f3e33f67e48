"""The field types with which settings are declared. absl's parsers validate their values."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from absl import flags

from data_pipelines.errors import UserError


@dataclasses.dataclass(frozen=True)
class Setting:
    """The declaration of one setting.

    Attributes:
        default: Its value in the default config.
        help: Its description.
        expected: A description of its valid values.
        parser: Converts a flag's string or a config's value to a valid value, or raises.
        affects_result: False if it only affects performance or reporting.
        is_custom_code: Whether it holds user-defined code, which only a config file can set.
    """

    default: Any
    help: str
    expected: str
    parser: Callable[[Any], Any]
    affects_result: bool = True
    is_custom_code: bool = False

    def parse_value(self, name: str, value: Any) -> Any:
        """Returns the value in the setting's type, or raises a `UserError` that names it."""
        if value is None and self.default is None:
            return None
        try:
            return self.parser(value)
        except (ValueError, TypeError):
            raise UserError(f"config.{name} is {value!r}; it must be {self.expected}.") from None


def define_string(default: str, help: str, **options: bool) -> Any:
    return _create_field(default, help, "a string", flags.ArgumentParser().parse, **options)


def define_strings(help: str) -> Any:
    parser = _create_list_parser(flags.ArgumentParser().parse)
    return _create_field((), help, "a list of names", parser)


def define_boolean(default: bool, help: str) -> Any:
    return _create_field(default, help, "true or false", flags.BooleanParser().parse)


def define_choice(names: tuple[str, ...], help: str) -> Any:
    """Declares one of `names`. The default is the first."""
    parser = flags.EnumParser(names).parse
    return _create_field(names[0], help, f"one of {', '.join(names)}", parser)


def define_choices(names: tuple[str, ...], help: str) -> Any:
    """Declares a nonempty subset of `names`. The default is all of them."""
    parser = _create_list_parser(flags.EnumParser(names).parse, may_be_empty=False)
    return _create_field(names, help, f"one or more of {', '.join(names)}", parser)


def define_integer(
    default: int | None, help: str, minimum: int = 1, maximum: int | None = None, **options: bool
) -> Any:
    parser = flags.IntegerParser(minimum, maximum or 2**31 - 1).parse
    expected = f"an integer {_format_range(minimum, maximum)}"
    return _create_field(default, help, expected, parser, **options)


def define_integers(default: tuple[int, ...], help: str) -> Any:
    parser = _create_list_parser(flags.IntegerParser(1).parse)
    return _create_field(default, help, "integers from 1 up", parser)


def define_float(
    default: float | None, help: str, minimum: float = 0, maximum: float | None = None
) -> Any:
    def parse_float(value: Any) -> float:
        parsed = flags.FloatParser(minimum, maximum).parse(value)
        if not math.isfinite(parsed):
            raise ValueError(value)
        return parsed

    return _create_field(default, help, f"a number {_format_range(minimum, maximum)}", parse_float)


def define_custom_code(help: str, *, is_module: bool = True) -> Any:
    """Declares a user-defined module or function. A stored config has its description instead."""

    def parse_code(value: Any) -> Any:
        is_valid = hasattr(value, "clone") if is_module else callable(value)
        if isinstance(value, str) or (is_valid and not isinstance(value, type)):
            return value
        raise TypeError(value)

    expected = "a Flax module, such as MyModule()" if is_module else "a function"
    return _create_field(None, help, expected, parse_code, is_custom_code=True)


def _create_field(
    default: Any, help: str, expected: str, parser: Callable[[Any], Any], **options: bool
) -> Any:
    setting = Setting(default, help, expected, parser, **options)
    return dataclasses.field(default=default, metadata={"setting": setting})


def _create_list_parser(
    parser: Callable[[Any], Any], *, may_be_empty: bool = True
) -> Callable[[Any], Any]:
    def parse_all(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):  # a flag: a,b or ('a', 'b')
            words = flags.ListParser().parse(value.strip("()[]"))
            value = [word.strip("'\"") for word in words if word]
        if not (value or may_be_empty):
            raise ValueError(value)
        return tuple(parser(item) for item in value)

    return parse_all


def _format_range(minimum: float, maximum: float | None) -> str:
    return f"from {minimum} up" if maximum is None else f"from {minimum} to {maximum}"
