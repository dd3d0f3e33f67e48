"""Class registries, to which a new trunk, ranker, detector or output adds itself."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Generic, TypeVar

__all__ = ["Registry"]

Base = TypeVar("Base")
Class = TypeVar("Class", bound=type)


class Registry(Generic[Base]):
    """Maps names to classes. The modules of `package` are imported when a name is first missing."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._classes: dict[str, type[Base]] = {}

    def register(self, *names: str) -> Callable[[Class], Class]:
        """Returns a class decorator that registers the class.

        Args:
            names: The names by which flags and settings refer to the class.
        """

        def add_class(cls: Class) -> Class:
            self._classes.update(dict.fromkeys(names, cls))
            return cls

        return add_class

    def find_class(self, name: str) -> type[Base] | None:
        """Returns the class that is registered as `name`, or None."""
        return self._classes.get(name) or self.load_all().get(name)

    def load_all(self) -> dict[str, type[Base]]:
        """Imports every module of the package, and returns all classes by name."""
        directories = importlib.import_module(self._package).__path__
        for module in pkgutil.walk_packages(directories, f"{self._package}."):
            importlib.import_module(module.name)
        return dict(self._classes)
