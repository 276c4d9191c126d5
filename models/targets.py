"""Finds and builds the class that a `_target_` names."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any, TypeVar

from meshmoe.models.config import ModelConfig, RouterConfig

T = TypeVar("T")

_OURS = "models", "trainer", "launch", "conf"


class TargetError(Exception):
    """A user's class cannot be found, or does not meet its protocol."""


def locate(key: str, target: str, base: type[T]) -> type[T]:
    module, _, name = target.rpartition(".")
    given = f"{key}._target_={target}"
    if not module or module.startswith("."):
        raise TargetError(f"{given} must be a module and a class, as in my_file.MyClass.")
    if (folder := str(Path.cwd())) not in sys.path:  # a console script leaves it out
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise TargetError(
                f"{given}: {module} imports {error.name}, which is missing."
            ) from None
        top = module.partition(".")[0]
        taken = f" meshmoe has a package `{top}` of its own, so rename yours." * (top in _OURS)
        raise TargetError(
            f"{given}: no module {module} is installed, or in {folder}.{taken}"
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise TargetError(
            f"{given}: {module} has no subclass of meshmoe.{base.__name__} by that name."
        )
    return found


def instantiate(key: str, section: ModelConfig | RouterConfig, base: type[T], *args: Any) -> T:
    if section._target_ is None:
        return base(*args)
    found = locate(key, section._target_, base)
    try:
        inspect.signature(found).bind(*args, **section.arguments)
    except TypeError as error:
        names = ", ".join(inspect.signature(found).parameters)
        raise TargetError(f"{key}: {section._target_}({names}) cannot be built: {error}.") from None
    return found(*args, **section.arguments)
