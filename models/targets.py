"""Imports and builds the custom model, router or callback class that a `_target_` names.

A class is named as `module.Class`, and its module is installed or in the working folder. A class
in `__main__`, such as one from a notebook, has no module that another process could import, so it
is sent to the ranks by value, with cloudpickle.
"""

import importlib
import inspect
import pickle
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType
from typing import Any, Protocol, TypeVar

from meshmoe.models.config import ModelConfig

T = TypeVar("T")


class TargetError(Exception):
    """A custom class cannot be found, or does not meet its protocol."""


class Section(Protocol):
    """A part of the config that may name a class, and keywords for its constructor."""

    @property
    def _target_(self) -> str | None: ...

    @property
    def arguments(self) -> dict[str, Any]: ...


def instantiate(key: str, section: Section, base: type[T], *args: Any) -> T:
    """Build `base`, or the subclass that the config section at `key` names, from `args`.

    A subclass also gets the section's `arguments` as keywords.
    """
    return locate_for(key, section, base, *args)(*args, **section.arguments)


def locate_for(key: str, section: Section, base: type[T], *args: Any) -> type[T]:
    """Return the class that `instantiate` builds, and check that it takes those arguments."""
    if section._target_ is None:
        return base
    found = locate(key, section._target_, base)
    signature = inspect.signature(found)
    try:
        signature.bind(*args, **section.arguments)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise TargetError(f"{key}: {section._target_}({names}) cannot be built: {error}.") from None
    return found


def locate(key: str, target: str, base: type[T]) -> type[T]:
    """Import the subclass of `base` that `target` names. `key` is its section, for messages."""
    module, _, name = target.rpartition(".")
    setting = f"{key}._target_={target}"
    if not module or module.startswith("."):
        raise TargetError(f"{setting} must be a module and a class, as in my_file.MyClass.")
    _search_working_folder()
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise TargetError(f"{setting}: {_describe_missing(module, error)}") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise TargetError(
            f"{setting}: {module} has no subclass of meshmoe.{base.__name__} by that name."
        )
    return found


def _search_working_folder() -> None:
    """Make modules in the working folder importable, as `python -m` does and `meshmoe` does not.

    The folder goes last, so that a file in it cannot shadow a library that is imported later.
    """
    folder = str(Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()  # the module may have been written after Python started


def _describe_missing(module: str, error: ModuleNotFoundError) -> str:
    if not f"{module}.".startswith(f"{error.name}."):
        return f"{module} imports {error.name}, which is missing."
    message = f"no module {module} is installed, or in {Path.cwd()}."
    package = module.partition(".")[0]
    if file := getattr(sys.modules.get(package), "__file__", None):  # it may shadow the user's
        message += f" `{package}` was imported from {file}."
    return message


def pickle_main_classes(config: ModelConfig, others: Iterable[Section] = ()) -> bytes | None:
    """Serialise the model's and the `others`' classes in `__main__`, for `restore_main_classes`.

    Return None if there is nothing to send. Raise a `TargetError` if the ranks could not get them.
    """
    main = sys.modules["__main__"]
    sections: list[Section] = [config, config.moe.router, *others]
    targets = [section._target_ for section in sections]
    names = [
        one.removeprefix("__main__.") for one in targets if one and one.startswith("__main__.")
    ]
    if not names:
        return None
    import cloudpickle

    # cloudpickle gives all functions of `__main__` one new dict with the globals that they use.
    # This empty function goes along to lead `restore_main_classes` to that dict.
    handle = FunctionType((lambda: None).__code__, vars(main))
    try:
        return cloudpickle.dumps(({name: getattr(main, name) for name in names}, handle))
    except Exception as error:  # an object's `__reduce__` may raise anything
        script = getattr(main, "__file__", None)
        if script is not None and Path(script).is_file():
            return None  # ranks import the script again, and find its top-level classes there
        raise TargetError(
            f"{' or '.join(f'__main__.{name}' for name in names)} cannot be sent to the ranks, "
            f"because it uses something that cannot be pickled: {error}. Move the class to a "
            "file, and name it as my_file.MyClass."
        ) from None


def restore_main_classes(pickled: bytes) -> None:
    """On a rank, define in `__main__` the classes that `pickle_main_classes` has serialised."""
    classes, handle = pickle.loads(pickled)
    main = vars(sys.modules["__main__"])
    # torch.compile looks a method's globals up in the module that the method names.
    main.update(
        {key: value for key, value in handle.__globals__.items() if not key.startswith("__")}
    )
    main.update(classes)
