"""What the stand-ins for other devices share."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from reject_ops._core import torch_internals


class StandIn(TorchDispatchMode):
    """`run` gets every call of PyTorch's own operators, those inside the package's too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "reject_ops":
            return self.run(func, args, kwargs or {})
        with self:
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)

    @contextlib.contextmanager
    def unseen(self):
        """Calls then take the route that they take under no mode. Yields a `monkeypatch`."""
        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(torch_internals, "dispatch_modes", lambda: 0)
            yield patch
