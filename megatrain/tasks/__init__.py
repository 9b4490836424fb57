"""The training stages."""

import importlib
from typing import TYPE_CHECKING

from megatrain.config.stages import stage_named
from megatrain.errors import UserError
from megatrain.io.user_code import import_object

if TYPE_CHECKING:
    from megatrain.learning.language_task import LanguageTask

_MODULES = {"rl": "rl.task"}


def load_task(name: str) -> "LanguageTask":
    """A built-in stage's by its name, or a user's as `FILE.py:CLASS`."""
    from megatrain.learning.language_task import LanguageTask

    if ":" not in name:
        module = importlib.import_module(f"{__name__}.{_MODULES.get(name, stage_named(name).name)}")
        return getattr(module, name.title())()
    kind = import_object(name, "STAGE")
    if not (isinstance(kind, type) and issubclass(kind, LanguageTask)):
        raise UserError(f"STAGE: {name} is not a subclass of megatrain.LanguageTask")
    return kind()
