"""A fit as one buffer, in a form that every loader and cast leaves as it is.

Each float32 is stored as three base-256 digits and an exponent: small whole numbers, which bfloat16
and float16 hold exactly. Integers would survive casts too, but a loader that converts to the
buffer's dtype would truncate format 1's temperature. Nothing is cached beside the buffer, since
some loaders replace it without a word to its module.
"""

import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._core.torch_internals import KeepsBufferDtypes
from .._core.tracing import can_read

FORMAT = 2
SCORES = 10  # numbers a row that every fit weighs; see rule.py
KEY = "_extra_state"  # as in format 1, so that loaders hand either to `set_extra_state`

_N = TypeVar("_N")


def _pack(values: Tensor) -> Tensor:
    fraction, exponent = values.float().frexp()
    whole = (fraction.nan_to_num(0, 0, 0) * 2**24).long()
    digits = [whole.sign() * (whole.abs() >> shift & 255) for shift in (16, 8, 0)]
    high = torch.where(values.float().isfinite(), digits[0], values.float())
    return torch.stack([high, *digits[1:], torch.where(whole == 0, 0, exponent - 8)], -1).float()


def _number(high: Any, middle: Any, low: Any, exponent: Any) -> Any:
    """Of floats or tensors."""
    return (high + middle / 256 + low / 65536) * 2.0**exponent


def _unpack(packed: Tensor) -> Tensor:
    return _number(*packed.float().unbind(-1))


class Header(NamedTuple, Generic[_N]):
    """Floats where the buffer can be read, and otherwise tensors. A flag is 0 or 1."""

    format: _N
    columns: _N  # of the scores; 1 for a binary model's
    probabilities: _N
    is_fitted: _N
    has_goal: _N  # and so thresholds of its own
    temperature: _N
    score_temperature: _N  # 1 where the fit ranks rows by their untouched confidence
    offset: _N


_HEADER = len(Header._fields)


class Layout(NamedTuple):
    """The header; a weight for each score and feature; and each class's term and threshold."""

    columns: int
    features: int
    probabilities: bool = False

    @property
    def classes(self) -> int:
        return max(self.columns, 2)

    @property
    def first_class(self) -> int:
        return _HEADER + SCORES + self.features

    @property
    def shape(self) -> tuple[int, int]:
        return self.first_class + 2 * self.classes, 4

    def header(self, **fields: float) -> Header[float]:
        blank = Header[float](FORMAT, self.columns, self.probabilities, 0, 0, 1, 1, 0)
        return blank._replace(**fields)

    def packed(
        self, header: Header[float], weights: Tensor, terms: Tensor, thresholds: Tensor
    ) -> Tensor:
        of_classes = torch.stack([terms, thresholds], 1).flatten()
        return _pack(torch.cat([weights.new_tensor(header), weights, of_classes]))

    def blank(self, **fields: float) -> Tensor:
        packed = torch.zeros(self.shape, dtype=torch.float32, device="cpu")
        packed[:_HEADER] = _pack(packed.new_tensor(self.header(**fields)))
        return packed


def _read_header(packed: Tensor) -> Header[float]:
    return Header._make([_number(*digits) for digits in packed[:_HEADER].tolist()])


class Fit(NamedTuple):
    """A view of the buffer, which unpacks only what is asked for."""

    packed: Tensor
    layout: Layout
    header: Header[Any]

    def weights(self) -> Tensor:
        return _unpack(self.packed[_HEADER : self.layout.first_class])

    def of_class(self, label: Tensor) -> tuple[Tensor, ...]:
        """Each row's term and threshold."""
        table = self.packed[self.layout.first_class :].reshape(-1, 2, 4)
        rows = table.index_select(0, label.flatten()).view(*label.shape, 2, 4)
        return _unpack(rows).unbind(-1)


def _before_loading(module: "HoldsFit", state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Gives the stored fit and the buffer one shape, which `load_state_dict` then requires."""
    if prefix + KEY in state:
        state[prefix + KEY] = packed = module._migrated(state[prefix + KEY])
        if packed.shape != module._extra_state.shape:
            module.set_extra_state(packed)


class HoldsFit(KeepsBufferDtypes):
    _extra_state: Tensor
    _layout: Layout

    def _hold(self, layout: Layout, device: Any) -> None:
        self._layout = layout
        self.register_buffer(KEY, torch.empty(layout.shape, dtype=torch.float32, device=device))
        self.register_load_state_dict_pre_hook(_before_loading)
        self._forget()

    def _fit(self) -> Fit:
        packed = self._extra_state
        if can_read(packed):
            return Fit(packed, self._layout, _read_header(packed))
        return Fit(packed, self._layout, Header(*_unpack(packed[:_HEADER]).unbind()))

    def _header(self) -> Header[float]:
        return _read_header(self._extra_state)

    def _forget(self) -> None:
        self._store(self._layout.blank())

    def _amend(self, **fields: float) -> None:
        header = self._header()._replace(**fields)
        if not 0 < header.temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, got {header.temperature}")
        packed = self._extra_state.clone()
        packed[:_HEADER] = self._layout.blank(**header._asdict())[:_HEADER]
        self._store(packed)

    def _store(self, packed: Tensor) -> None:
        """In place where it can, so that captured graphs see the new fit."""
        buffer = self._extra_state
        with torch.inference_mode(buffer.is_inference()):
            if packed.shape == buffer.shape:
                buffer.copy_(packed)
            else:
                self.register_buffer(KEY, packed.to(buffer.device, torch.float32, copy=True))

    def _migrated(self, state: Tensor) -> Tensor:
        if state.shape != (2,):
            return state
        temperature, offset = state.tolist()  # format 1
        fields = {"temperature": temperature, "score_temperature": temperature, "offset": offset}
        return self._layout.blank(**fields).to(state.device)

    def _adopt(self, layout: Layout) -> None:
        """Is called before a fit of this layout is loaded."""
        if layout != self._layout:
            raise ValueError(f"the stored fit is for {layout}, but this module has {self._layout}")

    def set_extra_state(self, state: Tensor) -> None:
        """Loads a fit of any format. Transformers calls this in place of `load_state_dict`."""
        if (packed := self._migrated(state)).is_meta:
            return
        is_table = packed.dim() == 2 and packed.shape[1] == 4 and len(packed) >= _HEADER
        if not is_table or (header := _read_header(packed)).format != FORMAT:
            raise ValueError(f"the stored fit is not of format 1 or {FORMAT}; upgrade reject_ops")
        layout = Layout(int(header.columns), 0, bool(header.probabilities))
        self._adopt(layout := layout._replace(features=len(packed) - layout.shape[0]))
        self._layout = layout
        if self._extra_state.is_meta:
            self.register_buffer(KEY, torch.empty_like(packed, dtype=torch.float32))
        self._store(packed)

    # A buffer that leaves the meta device unloaded would hold stale memory. Transformers does
    # that by assignment to what a checkpoint lacks, and `to_empty` to everything.

    def __setattr__(self, name: str, value: Any) -> None:
        was_meta = name == KEY and self._extra_state.is_meta
        super().__setattr__(name, torch.empty_like(value) if was_meta else value)
        if was_meta:
            self._forget()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self._extra_state.is_meta
        super()._apply(fn, recurse)
        if was_meta:
            self._forget()
        return self
