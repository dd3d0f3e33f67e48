"""Ranks the people in images and videos by importance.

usage: point-jax COMMAND [FLAGS]
"""

import importlib
import runpy
import sys

import point_jax

COMMANDS = (
    "predict",
    "reframe",
    "prepare",
    "train",
    "evaluate",
    "compare",
    "ablate",
    "convert",
    "export",
)


def format_overview() -> str:
    """Returns the text of `point-jax --help`: the first line of each command's own help."""
    lines = [__doc__]
    for command in COMMANDS:
        description = importlib.import_module(f"point_jax.{command}").__doc__ or ""
        lines.append(f"  {command:<10}{description.splitlines()[0]}")
    lines.append(
        "\n`point-jax COMMAND --help` lists its flags, and `point-jax --version` the version."
    )
    return "\n".join(lines)


def main() -> None:
    """Runs `point-jax COMMAND` as `python -m point_jax.COMMAND`."""
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command == "--version":
        print(f"point-jax {point_jax.__version__}")
    elif command in ("--help", "-h", "help"):
        print(format_overview())
    elif command in COMMANDS:
        del sys.argv[1]
        runpy.run_module(f"point_jax.{command}", run_name="__main__")
    else:
        sys.exit(f"Error: There is no command {command!r}; choose from {', '.join(COMMANDS)}.")


if __name__ == "__main__":
    main()
