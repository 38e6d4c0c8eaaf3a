"""Neither `Trainer` nor peft tells a model that it has taken it, so the model looks for them."""

import inspect
from typing import Any


def caller_in(module: str) -> Any:
    """The nearest object on the call stack that is running a method from this module, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == module and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None
