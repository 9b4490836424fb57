"""Train language models on DeepSpeed ZeRO or PyTorch FSDP, and resume anywhere.

`__all__` is the whole public Python interface. Each name loads when it is first used.
"""

import importlib
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatrain.cli.train import train
    from megatrain.errors import UserError
    from megatrain.learning.language_task import LanguageTask
    from megatrain.learning.task import Event, Step, Task
    from megatrain.running.run import Outcome

__all__ = ["Event", "LanguageTask", "Outcome", "Step", "Task", "UserError", "train"]

_MODULES = {
    "train": "cli.train",
    "UserError": "errors",
    "LanguageTask": "learning.language_task",
    "Outcome": "running.run",
    **dict.fromkeys(["Event", "Step", "Task"], "learning.task"),
}

# transformers imports torchao wherever that is installed, which then lists the GPU libraries that it can't
# load, and PyTorch remarks on its enums. Neither bears on a run.
logging.getLogger("torchao").addFilter(lambda record: not str(record.msg).startswith("Failed to load"))
logging.getLogger("torch.utils._pytree").addFilter(
    lambda record: "is an Enum subclass" not in str(record.msg)
)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'megatrain' has no attribute {name!r}")
        return getattr(importlib.import_module(f"megatrain.{_MODULES[name]}"), name)
