"""A user's own function, named as `package.module:name` or `path/to/file.py:name`."""

import importlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ttrl.errors import UserError


def load_plugin(spec: str, flag: str, built_in: Iterable[str] = ()) -> Callable[..., Any]:
    location, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not location:
        raise UserError(f"{flag} {spec!r} is unknown. Use {', '.join([*built_in, 'your own module:function'])}.")
    folder = Path.cwd()  # a console script does not search the working directory by itself
    if location.endswith(".py"):
        folder, location = Path(location).resolve().parent, Path(location).stem
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        return getattr(importlib.import_module(location), name)
    except (ImportError, AttributeError) as error:
        raise UserError(f"{flag} {spec!r} cannot be imported: {error}") from error
