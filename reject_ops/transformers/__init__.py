"""Makes a Hugging Face Transformers model able to abstain. See docs/transformers.md."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "reject_ops.transformers needs its extra: pip install 'reject_ops[transformers]'",
        name="transformers",
    )

from ._attaching import add_rejection
from ._deciding import calibrate, decide
from ._generation import Completion, generate
from ._loading import from_pretrained
from ._metrics import decisions_in, metrics_for
from ._model import head_of

__all__ = [
    "Completion",
    "add_rejection",
    "calibrate",
    "decide",
    "decisions_in",
    "from_pretrained",
    "generate",
    "head_of",
    "metrics_for",
]
