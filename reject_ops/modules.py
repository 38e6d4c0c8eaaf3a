"""The loss as a module."""

from typing import Any

import torch
from torch import Tensor

from ._core import arguments
from ._core.dtypes import in_compute_type
from ._core.labels import Target
from ._core.objective import LossOptions, Phi
from ._core.torch_internals import KeepsBufferDtypes
from .functional import reject_loss


class LossSettings(KeepsBufferDtypes):
    """Holds the options that `RejectLoss` and `RejectHead` share. Each may be set between steps."""

    cost: float | Tensor
    q: float | Tensor | None
    class_weight: Tensor | None

    def __init__(
        self,
        cost: float | Tensor,
        *,
        phi: Phi = "ce",
        q: float | Tensor | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        arguments.check_choices(phi, q, reduction, label_smoothing)
        arguments.check_backend(backend)
        self.phi, self.ignore_index, self.reduction = phi, ignore_index, reduction
        self.label_smoothing, self.backend = label_smoothing, backend
        for name, value in (("cost", cost), ("q", q), ("class_weight", weight)):
            if isinstance(value, torch.nn.Parameter) or (value is None and name != "cost"):
                setattr(self, name, value)
            elif isinstance(value, Tensor):  # loaders cast what was stored to the buffer's dtype
                self.register_buffer(name, in_compute_type(value, value))
            elif name == "class_weight":
                raise TypeError(f"weight must be a tensor, got {type(value).__name__}")
            else:
                setattr(self, name, arguments.fraction(name, value))  # type: ignore[arg-type]

    def options(self) -> LossOptions:
        return LossOptions(
            phi=self.phi,
            q=self.q,
            weight=self.class_weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"cost={self.cost}, phi={self.phi!r}"


class RejectLoss(LossSettings):
    """`reject_loss` as a module. It takes that function's options, except `reject_logit`."""

    def __init__(
        self,
        cost: float | Tensor,
        *,
        anchored: bool = False,
        dim: int = 1,
        inplace: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(cost, **options)
        self.anchored, self.dim, self.inplace = anchored, dim, inplace

    def forward(
        self,
        input: Tensor,
        target: Target,
        cost: float | Tensor | None = None,
        reject_logit: Tensor | None = None,
    ) -> Tensor:
        """A `cost` given here replaces the module's for this call."""
        cost = self.cost if cost is None else cost
        return reject_loss(
            input,
            target,
            cost,
            reject_logit=reject_logit,
            anchored=self.anchored,
            dim=self.dim,
            inplace=self.inplace,
            **self.options()._asdict(),
        )
