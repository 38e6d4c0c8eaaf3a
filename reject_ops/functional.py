"""The losses on logits."""

import torch
from torch import Tensor

from . import _arguments, _backends, _fused, _ranges, _sharding, _unfused, reference
from ._autograd import objective_needs_grad
from ._objective import Columns, Phi, row_shape
from ._rows import Rows, weighed
from ._statistics import RowStatistics, from_table


def reject_loss(
    input: Tensor,
    target: Tensor,
    cost: float | Tensor,
    *,
    phi: Phi = "ce",
    q: float | Tensor | None = None,
    reject_logit: Tensor | None = None,
    anchored: bool = False,
    dim: int = 1,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """Φ(u, y) + (1 - cost) Φ(u, reject), the loss of Cao et al. (2022).

    Args:
        input: Logits, with K classes and then the reject logit along `dim`. A DTensor may be
            sharded along `dim`.
        target: Class indices in [0, K), shaped like `input` without `dim`; or probabilities,
            with K entries along `dim`.
        cost: The cost of rejecting, in [0, 1], where a wrong answer costs 1. A tensor broadcasts
            to the rows.
        phi: "ce", "gce", "mae", "squared", "least_squares", a `FromLogProb`, or any callable
            `(logits, target) -> one loss a row`.
        q: GCE's exponent, in [0, 1]; 0.7 by default.
        reject_logit: One a row. `input` then holds only the K classes.
        anchored: Take `reject_logit` as an offset from the logsumexp of the class logits.
        dim: The class dimension. Use -1 for (B, T, C).
        weight: K class weights. `weight[y]` scales the whole row.
        ignore_index: A target whose row is left out.
        reduction: "mean", "sum" or "none", as in `F.cross_entropy`.
        label_smoothing: For CE; smooths both terms over the K + 1 entries.
        backend: "auto" uses the kernels wherever they apply, "fused" uses them or raises, and
            "reference" is plain PyTorch.

    Returns:
        The loss: float64 for float64 input, and float32 otherwise.
    """
    dim = _arguments.class_dim(input, dim)
    sharded = type(input) is not Tensor and _sharding.is_distributed(input)
    if sharded:
        target, cost, reject_logit, weight = _sharding.whole(target, cost, reject_logit, weight)
    rows, tail = row_shape(input, dim), int(reject_logit is None)
    classes = _arguments.class_count("input", input.shape[dim], tail)
    like = input.to_local() if sharded else input  # type: ignore[attr-defined]
    reject_logit = _arguments.row_logits("reject_logit", reject_logit, rows, like)
    objective = _arguments.objective(
        like,
        rows,
        classes,
        cost,
        phi,
        q,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        anchored,
    )
    if anchored:
        _arguments.check_anchor(reject_logit, phi)
    if _unfused.needs_whole_rows(target, phi):
        _unfused.check_allowed(input, backend)
        if target.is_floating_point():
            target = _unfused.probabilities(target, (*rows[:dim], classes, *rows[dim:]), dim, input)
        else:
            target = _arguments.class_indices(target, rows, input.device)
        return _unfused.loss(input, reject_logit, dim, target, objective, backend)

    target = _arguments.class_indices(target, rows, like.device)
    columns = Columns(dim, tail, objective.moment, ignore_index)
    if sharded:
        table = _sharding.statistics(input, target, columns, backend, objective.cost)
    else:
        route = _backends.choose(backend, input, target, reject_logit, *objective[1:4])
        if (
            route != _backends.REFERENCE
            and type(phi) is str
            and not objective_needs_grad(objective)
        ):
            return _fused.loss(route, (input, target, reject_logit, columns, objective))
        table = _fused.statistics(route, input, target, columns)
    return reference.loss(table, Rows.checked(target, objective, classes), reject_logit, classes)


def row_statistics(
    input: Tensor,
    target: Tensor | None = None,
    *,
    tail: int = 0,
    moment: str | None = None,
    dim: int = 1,
    ignore_index: int = -100,
    backend: str = "auto",
) -> RowStatistics:
    """A few differentiable numbers for each row, from which a loss of your own runs fused.

    Args:
        input: Logits. A DTensor may be sharded along `dim`.
        target: Class indices, or None.
        tail: How many trailing columns are not classes, such as 1 for a reject logit.
        moment: What `extra` holds: "exp_squared" for Σ exp(u_k - shift)² without the label, or
            "sum" for Σ (u_k - shift) over all classes.
        dim, ignore_index, backend: As in `reject_loss`.
    """
    if moment not in (None, "exp_squared", "sum"):
        raise ValueError(f"moment must be None, 'exp_squared' or 'sum', got {moment!r}")
    if tail < 0:
        raise ValueError(f"tail must be 0 or more, got {tail}")
    columns = Columns(_arguments.class_dim(input, dim), tail, moment or "none", ignore_index)
    classes = _arguments.class_count("input", input.shape[columns.dim], tail)
    if target is not None:
        (target,) = _sharding.whole(target)
        target = _arguments.class_indices(target, columns.row_shape(input), input.device)
    if _sharding.is_distributed(input):
        table = _sharding.statistics(input, target, columns, backend)
    else:
        if target is not None:
            target = _ranges.checked_target(target, classes, ignore_index)
        table = _fused.statistics(_backends.choose(backend, input, target), input, target, columns)
    return from_table(table, labelled=target is not None)


def defer_loss(
    input: Tensor,
    target: Tensor,
    expert: Tensor,
    *,
    alpha: float = 1.0,
    dim: int = 1,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Learning to defer (Mozannar and Sontag, 2020), to one expert or several.

        -(alpha if any expert is right, else 1) log p_y - Σ_j [expert j is right] log p_(K + j)

    Args:
        input: Logits, with K classes and then one logit for each expert along `dim`.
        target: Class indices.
        expert: The experts' answers: shaped like `target` for one, with a last dimension of J for
            several. A bool tensor says instead whether each was right.
        alpha: The weight of the class term where an expert is right. Below 1, the model spends
            less of itself on those examples; only 1 is consistent.
        dim, weight, ignore_index, reduction, backend: As in `reject_loss`.
    """
    target, expert, weight = _sharding.whole(target, expert, weight)
    dim = _arguments.class_dim(input, dim)
    rows = row_shape(input, dim)
    target = _arguments.class_indices(target, rows, input.device)
    _arguments.check_tensor("expert", expert, input.device)
    if expert.is_floating_point() or expert.is_complex():
        raise TypeError(f"expert must hold class indices or bools, got {expert.dtype}")
    answers = expert[..., None] if expert.shape == rows else expert
    if answers.dim() == 0 or answers.shape[:-1] != rows or answers.shape[-1] == 0:
        raise ValueError(
            f"expert is shaped {tuple(expert.shape)}; it must be {rows}, or that and then the "
            "number of experts"
        )
    if not 0 <= alpha < float("inf"):
        raise ValueError(f"alpha must be finite and 0 or more, got {alpha}")
    right = answers if answers.dtype == torch.bool else answers == target[..., None]
    experts = right.shape[-1]
    if experts == 1 and alpha == 1:  # rejecting costs 1 where the expert is wrong
        return reject_loss(
            input,
            target,
            ~right[..., 0],
            dim=dim,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            backend=backend,
        )

    row = row_statistics(
        input, target, tail=experts, dim=dim, ignore_index=ignore_index, backend=backend
    )
    classes = input.shape[dim] - experts
    objective = _arguments.objective(
        row.shift, rows, classes, 0.0, "ce", None, weight, ignore_index, reduction, 0.0
    )
    shares = right.movedim(-1, 0).to(row.shift.dtype)
    own = torch.ones_like(row.shift) if alpha == 1 else 1 - (1 - alpha) * shares.amax(0)
    losses = -weighed(torch.cat([own[None], shares]), row.log_probs()).sum(0)
    return Rows.of(target, objective).reduced(losses)
