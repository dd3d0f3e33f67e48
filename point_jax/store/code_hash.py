"""Hashes custom code, so that a run or a model detects that a user's module was edited."""

import ast
import dataclasses
import functools
import inspect
import site
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from data_pipelines.utils.hashing import hash_repr

_LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
_PROJECT_PACKAGES = ("point_jax", "data_pipelines")


def hash_code(value: object) -> str:
    """Hashes the classes of `value`, and the user's functions and constants that they use.

    Comments, docstrings, formatting and library code are excluded. A library's class or function,
    including this project's, contributes only its `__name__`. Models store the digest.
    """
    return hash_repr(list(_CodeWalker(_get_package(value)).iter_tokens(value)))


class _CodeWalker:
    """Traverses user code and its constants. `package` is user code wherever it is installed."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: dict[int, object] = {}

    def iter_tokens(self, value: Any) -> Iterator[object]:
        if isinstance(value, int | float | str | bytes | None):
            yield value
        elif hasattr(value, "__array__") and not isinstance(value, type):
            yield np.asarray(value).tobytes()
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for child in self._iter_children(value):
                yield from self.iter_tokens(child)

    def _iter_children(self, value: Any) -> Iterator[object]:
        if isinstance(value, tuple | list):
            yield from value
        elif isinstance(value, dict):
            yield from value.items()
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, slice | range):
            yield from (value.start, value.stop, value.step)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, type):
            yield from self._iter_class_children(value)
        elif callable(value) and hasattr(value, "__wrapped__"):  # as by Flax, or by jax.jit
            yield value.__wrapped__
        elif isinstance(value, FunctionType) and self._is_user_function(value):
            yield from self._iter_function_children(value)
        elif dataclasses.is_dataclass(value):
            yield type(value)
            fields = (
                field
                for field in dataclasses.fields(value)
                if "depends_on_device" not in field.metadata
            )
            yield from (getattr(value, field.name, None) for field in fields)
        elif inspect.isroutine(value) or isinstance(value, np.ufunc):
            yield value.__name__  # as in `reduce = jnp.mean`
        else:
            yield type(value)
            if isinstance(value, SimpleNamespace) or self._is_user_class(type(value)):
                yield getattr(value, "__dict__", None)

    def _iter_class_children(self, cls: type) -> Iterator[object]:
        if not self._is_user_class(cls):
            yield cls.__name__  # as in `dtype = jnp.float32`
        for base in filter(self._is_user_class, cls.__mro__):
            members = sorted(vars(base).items())
            yield from (member for name, member in members if self._is_hashed_member(name, member))

    def _is_user_class(self, cls: type) -> bool:
        functions = [
            inspect.unwrap(member)
            for member in vars(cls).values()
            if isinstance(member, FunctionType)
        ]
        is_in_script = cls.__module__ in ("__main__", "<run_path>")
        if is_in_script or any(map(self._is_user_function, functions)):
            return True
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        return self._is_user_file(file, cls.__module__)

    def _is_hashed_member(self, name: str, member: Any) -> bool:
        """Returns False for the version-dependent members that Python and Flax generate."""
        if isinstance(member, FunctionType):
            return self._is_user_function(inspect.unwrap(member))
        if name.startswith("_"):
            return name.isupper()  # a private constant
        return name not in ("name", "parent", "scope")

    def _iter_function_children(self, function: FunctionType) -> Iterator[object]:
        yield _serialize_syntax(function)
        yield from (function.__defaults__, function.__kwdefaults__)
        yield from (cell.cell_contents for cell in function.__closure__ or ())
        names = sorted(set(_iter_names(function.__code__)))
        namespace = function.__globals__
        for referenced in (namespace[name] for name in names if name in namespace):
            if not isinstance(referenced, ModuleType):
                yield referenced
            elif self._is_user_file(getattr(referenced, "__file__", None), referenced.__name__):
                yield from (vars(referenced)[name] for name in names if name in vars(referenced))

    def _is_user_function(self, function: Any) -> bool:
        if not isinstance(function, FunctionType):
            return False
        file = function.__code__.co_filename
        is_generated = file == "<string>" and function.__name__ != "__call__"  # by dataclasses
        module = function.__globals__.get("__name__", "")
        return not is_generated and self._is_user_file(file, module)

    def _is_user_file(self, file: str | None, module: str) -> bool:
        package = module.partition(".")[0]
        if not file or package in _PROJECT_PACKAGES:
            return False
        return package == self._package or not file.startswith((*_LIBRARY_DIRECTORIES, "<frozen"))


def _get_package(value: object) -> str:
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return "" if package in ("flax", "jax", "optax", "functools") else package


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)


def _serialize_syntax(function: FunctionType) -> str:
    """Serializes the function's syntax tree, identically in every version of Python."""
    try:
        tree = _parse_function(function)
    except (OSError, SyntaxError):  # it was defined interactively
        code = function.__code__
        constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
        return repr((code.co_names, constants, code.co_code))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    tokens: list[object] = []
    for node in ast.walk(tree):
        tokens.append(type(node).__name__)
        for name, field in ast.iter_fields(node):
            if isinstance(field, ast.AST):
                tokens.append(name)  # distinguishes x[1:] from x[:1]
            elif isinstance(field, list):
                tokens += [name, len(field)] if field else []
            elif field is not None:
                tokens.append(field)
    return repr(tokens)


def _parse_function(function: FunctionType) -> ast.AST:
    """Parses only the definition, without the rest of a statement that contains a lambda."""
    if function.__name__ != "<lambda>":
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    module_tree = ast.parse("".join(inspect.findsource(function)[0]))
    line = function.__code__.co_firstlineno
    lambdas = [
        node
        for node in ast.walk(module_tree)
        if isinstance(node, ast.Lambda) and node.lineno == line
    ]
    return ast.Tuple(list(lambdas), ast.Load())
