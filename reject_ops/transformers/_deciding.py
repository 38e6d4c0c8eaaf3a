"""A model's decisions, and their calibration."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.modeling_utils import unwrap_model

from .._core.decision import Decision
from .._fitting.goal import Goal
from ..head import RejectHead
from ._adapters import save_head_with_all
from ._binding import run_head
from ._deferred import IGNORED, DeferredLogits
from ._head import ModelHead
from ._model import rejecting_model
from ._probe import evaluating
from ._readers import READER, Reader, by_sequence


class _Applying(Reader):
    """Runs the head inside the model's `forward`, where FSDP has gathered the weights."""

    def __init__(self, compute: Callable[[RejectHead, Tensor], Any]) -> None:
        self.compute = compute

    def logits(self, head: ModelHead, logits: DeferredLogits) -> None:
        self.result = run_head(head, logits, self.compute)


class _Collecting(Reader):
    """The rows that the model's loss counts, each with its place in the batch."""

    def loss(
        self, head: ModelHead, logits: DeferredLogits, target: Tensor, reduction: str
    ) -> Tensor:
        self.hidden, self.target = logits.hidden, target.to(logits.device)
        return super().loss(head, logits, target, reduction)

    def logits(self, head: ModelHead, logits: DeferredLogits) -> None:
        counted = self.target != IGNORED
        self.sequence = by_sequence(counted, logits).nonzero()[:, 0]
        self.hidden, self.target, self.sequences = (
            self.hidden[counted],
            self.target[counted],
            logits.shape[0],
        )


def _read(model: nn.Module, inputs: Mapping[str, Any], reader: Reader) -> None:
    device = rejecting_model(model).device
    inputs = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
    with evaluating(model):
        unwrap_model(model)(**inputs, **{READER: reader})
    reader.check_called()


def decide(model: nn.Module, *, cost: float | Tensor | None = None, **inputs: Any) -> Decision:
    """One decision for each row of the logits that `model(**inputs)` would return.

    Dropout is off. A `cost` replaces the head's for this call, and any goal it was calibrated to.
    """
    _read(model, inputs, reader := _Applying(lambda head, hidden: head(hidden, cost=cost)))
    return reader.result


def calibrate(
    model: nn.Module,
    batches: Iterable[Mapping[str, Any]],
    cost: float | None = None,
    *,
    coverage: float | None = None,
    accepted_error: float | None = None,
    confidence_level: float | None = 0.95,
    per_class: bool = False,
) -> None:
    """Fits the model's decisions to a goal, as `RejectHead.calibrate` does.

    `batches` are the model's inputs with their labels, on data that it was not trained on. The
    rows of one sequence form a group. Where sequences depend on each other, give every batch a
    "groups" entry with one integer for each sequence.
    """
    inner = rejecting_model(model)
    Goal.checked(cost, coverage, accepted_error, confidence_level, per_class)
    if isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of batches, got one batch: pass [batch]")
    hidden, targets, groups, named, sequences = [], [], [], set(), 0
    with torch.compiler.set_stance("force_eager"):
        for batch in tqdm(batches, "reading the validation batches", delay=2, leave=False):
            if not isinstance(batch, Mapping) or batch.get("labels") is None:
                raise ValueError("each batch must be a dict of the model's inputs with 'labels'")
            if getattr(batch.get("input_ids"), "ndim", 2) < 2:
                raise ValueError("batches holds single sequences: batch them, as a DataLoader does")
            inputs = {name: value for name, value in batch.items() if name != "groups"}
            _read(model, inputs, rows := _Collecting())
            ids = torch.as_tensor(batch.get("groups", torch.arange(rows.sequences) + sequences))
            named.add("groups" in batch)
            if ids.shape != (rows.sequences,) or len(named) > 1:
                raise ValueError("'groups' must be in every batch or none, one for each sequence")
            hidden.append(rows.hidden)
            targets.append(rows.target)
            groups.append(ids.to(rows.target.device)[rows.sequence])
            sequences += rows.sequences
        if not hidden:
            raise ValueError("batches is empty")
        group = torch.cat(groups)

        def fit(head: RejectHead, like: Tensor) -> None:
            head.calibrate(
                torch.cat(hidden).to(like),
                torch.cat(targets).to(like.device),
                cost,
                coverage=coverage,
                accepted_error=accepted_error,
                confidence_level=confidence_level,
                per_class=per_class,
                groups=group if len(group.unique()) < len(group) else None,
            )

        save_head_with_all(unwrap_model(model), inner)
        _read(model, inputs, _Applying(fit))
