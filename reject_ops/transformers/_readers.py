"""What one call of a model does with its deferred logits."""

from typing import Any

from torch import Tensor

from .._core.decision import Decision
from ..head import RejectHead
from ._binding import run_head
from ._deferred import IGNORED, DeferredLogits, Unsupported
from ._head import ModelHead

READER = "reject_ops_reader"  # the keyword that carries one through any wrapper of the model


class Reader:
    was_called = False

    def loss(
        self, head: ModelHead, logits: DeferredLogits, target: Tensor, reduction: str
    ) -> Tensor:
        """In place of the model's cross entropy on `logits`, which it has flattened."""
        return logits.hidden.new_zeros(target.shape if reduction == "none" else ())

    def logits(self, head: ModelHead, logits: DeferredLogits) -> Any:
        """In place of the logits among the model's outputs."""
        return None

    def check_called(self) -> None:
        if not self.was_called:
            raise Unsupported(
                "something has replaced this model's forward, as TRL's trainers and Liger do, so "
                "its reject head would take no part. Use Transformers' Trainer, or train the "
                "plain model, save it, and load it with from_pretrained(folder, cost=...)."
            )


class GatheredDecision(Decision):
    """`Trainer` rebuilds every tuple from one iterable, and pads flags with -100."""

    __slots__ = ()

    def __new__(cls, *fields: Any) -> "GatheredDecision":
        label, rejected, margin = fields if len(fields) == 3 else fields[0]
        if isinstance(rejected, Tensor):
            rejected = rejected.bool()
        return super().__new__(cls, label, rejected, margin)


def by_sequence(rows: Tensor, logits: DeferredLogits) -> Tensor:
    """Flat rows, shaped (batch, positions) if the model's logits have positions."""
    return rows.reshape(logits.shape[0], -1) if logits.ndim > 2 else rows


class Scoring(Reader):
    """The loss, and in evaluation also the decisions beside their targets."""

    def __init__(self, items: Tensor | int | None, decides: bool) -> None:
        self.items, self.decides = items, decides
        self.decided: tuple[Decision, Tensor] | None = None

    def loss(
        self, head: ModelHead, logits: DeferredLogits, target: Tensor, reduction: str
    ) -> Tensor:
        # `Trainer` counts on the division once it has passed `num_items_in_batch`. Some models
        # take that argument and average anyway, which breaks gradient accumulation.
        items = self.items if reduction == "mean" else None
        target = target.to(head.settings.device)

        def score(head: RejectHead, hidden: Tensor) -> Tensor:
            head.reduction, head.ignore_index = reduction if items is None else "sum", IGNORED
            if not self.decides:
                return head(hidden, target)
            loss, decision = head(hidden, target, return_decision=True)
            self.decided = decision, target
            return loss

        loss = run_head(head, logits, score)
        if isinstance(items, Tensor):
            items = items.to(loss.device).reshape(())
        return loss if items is None else loss / items

    def logits(self, head: ModelHead, logits: DeferredLogits) -> Any:
        if self.decided is None:
            return None
        decision, target = self.decided
        fields = [by_sequence(field, logits) for field in decision]
        return GatheredDecision(*fields), by_sequence(target, logits)
