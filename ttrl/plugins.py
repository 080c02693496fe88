"""A user's own function, named as `package.module:name` or `path/to/file.py:name`."""

import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from ttrl.errors import UserError
from ttrl.seeds import derive_seed

Fields = ParamSpec("Fields")
Part = TypeVar("Part")
Declared = TypeVar("Declared")


def find_part(spec: str, flag: str, built_in: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    if built_in and spec in built_in:
        return built_in[spec]
    location, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not location:
        known = ", ".join([*(built_in or ()), "your own module:function"])
        raise UserError(f"{flag} {spec!r} is unknown. Use {known}.")
    try:
        if location.endswith(".py"):
            return getattr(_import_file(Path(location).resolve()), name)
        _search(Path.cwd())  # a console script does not search the working directory by itself
        return getattr(importlib.import_module(location), name)
    except (ImportError, AttributeError, OSError, SyntaxError) as error:
        raise UserError(f"{flag} {spec!r} cannot be imported: {error}") from error


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(path: Path) -> ModuleType:
    """Under a name of its place and its text, so that no other file, and no earlier version, is taken for it."""
    source = path.read_bytes()
    name = f"ttrl_plugin_{derive_seed(str(path), source)}"
    if name not in sys.modules:
        _search(path.parent)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def declares(kind: Callable[Fields, Any]) -> Callable[Fields, Callable[[Part], Part]]:
    """A decorator by which a part declares its traits, so that no code need ask its name."""

    def with_traits(*arguments: Fields.args, **traits: Fields.kwargs) -> Callable[[Part], Part]:
        def declare(part: Any) -> Any:
            part.traits = kind(*arguments, **traits)
            return part

        return declare

    return with_traits


def traits_of(part: object, kind: type[Declared]) -> Declared:
    return getattr(part, "traits", None) or kind()
