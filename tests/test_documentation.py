"""Tests that the released API still exists, and that the docs match the code."""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

from docs import generate
from point_jax.__main__ import COMMANDS
from point_jax.config import SETTINGS

ROOT = Path(__file__).parents[1]
RELEASED_API = json.loads((ROOT / "tests/reference/released_api.json").read_text())
PAGES = [ROOT / "README.md", ROOT / "point_jax/shipped/README.md", *sorted(ROOT.glob("docs/*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def get_command_flags(command):
    return set(importlib.import_module(f"point_jax.{command}").FLAGS)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_released_names_keep_their_parameters():
    for name, expected in RELEASED_API["parameters"].items():
        value = pkgutil.resolve_name(name)
        if expected is not None:
            actual = list(generate.get_public_signature(value).parameters)
            if name == "point_jax.FrameRanking":  # its keyword-only fields follow all of Ranking's
                actual = [key for key in actual if key not in ("faces", "confidence", "indices")]
            assert actual[: len(expected)] == expected, name


def test_released_classes_keep_their_attributes():
    for name, attributes in RELEASED_API["attributes"].items():
        cls = pkgutil.resolve_name(name)
        actual = {*dir(cls), *cls.__annotations__}
        if dataclasses.is_dataclass(cls):
            actual |= {field.name for field in dataclasses.fields(cls)}
        actual |= set(re.findall(r"self\.(\w+) = ", inspect.getsource(cls)))
        assert set(attributes) <= actual, name


def test_released_commands_keep_their_flags_and_settings():
    for command, expected in RELEASED_API["flags"].items():
        assert set(expected) <= get_command_flags(command)
    assert set(RELEASED_API["settings"]) <= set(SETTINGS)


@for_each_page
def test_documented_python_names_resolve(page):
    text = page.read_text().replace("point_jax.VERB", "point_jax")
    names = re.findall(r"(?<![\w/.#])(?:point_jax|data_pipelines|benchmarks)(?:\.\w+)+", text)
    for module, imported in re.findall(r"^from (point_jax\S*|data_p\S+) import (.*)", text, re.M):
        names += [f"{module}.{name}" for name in imported.split(", ")]
    for name in names:
        assert pkgutil.resolve_name(name) is not None


@for_each_page
def test_documented_commands_use_existing_flags(page):
    pattern = rf"(?:point-jax |point_jax\.)({'|'.join(COMMANDS)})( [^`#\n]*)"
    for command, arguments in re.findall(pattern, page.read_text()):
        flags = set(re.findall(r" --([a-z_.]+)(?![\w.])", arguments))
        assert flags <= {"help", *get_command_flags(command)}, arguments


@for_each_page
def test_documented_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in list_anchors(file), (target, anchor)


def test_generated_pages_are_current():
    for file, text in generate.build_pages().items():
        assert file.read_text() == text, "run `python -m docs.generate`"
