"""Greedy generation that stops each sequence at its first refusal."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import StoppingCriteriaList, StopStringCriteria
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.utils import GENERATION_MODES_MAPPING
from transformers.integrations.fsdp import is_fsdp_managed_module
from transformers.modeling_utils import unwrap_model

from ._binding import run_head
from ._deferred import DeferredLogits
from ._head import ModelHead
from ._model import rejecting_model
from ._probe import evaluating
from ._readers import READER, Reader

# The head vouches for the best token alone, and a streamer would show a token before its decision.
_FIXED = {
    "do_sample": False,
    "num_beams": 1,
    "return_dict_in_generate": False,
    "guidance_scale": None,
    "prompt_lookup_num_tokens": None,
    "assistant_model": None,
    "streamer": None,
}


class Completion(NamedTuple):
    """What `generate` returns, with one entry for each sequence."""

    sequences: Tensor  # as from `model.generate`, with padding from where each stopped
    lengths: Tensor  # how many new tokens it kept
    refused: Tensor  # whether a refusal stopped it, and not its end or a limit

    def new_tokens(self) -> list[Tensor]:
        """Each sequence's new tokens, without its prompt and padding."""
        lengths = self.lengths.tolist()
        start = self.sequences.shape[1] - max(lengths)
        return [row[start : start + n] for row, n in zip(self.sequences, lengths, strict=True)]


class _Decoding(Reader):
    """Transformers' own loop, with a last logits processor and a stopping criterion of ours."""

    def __init__(self, cost: float | Tensor | None, synced: bool | None) -> None:
        self.cost, self.synced = cost, synced

    def logits(self, head: ModelHead, logits: DeferredLogits) -> Tensor:
        """One product serves both the loop and the decision."""
        last = logits[:, -1:]
        output = last.layer(last.hidden)
        self.decision = run_head(head, last, lambda h, x: h(x, cost=self.cost), output)
        return last.transform(output)

    def _choose(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.check_called()
        self.was_called = False
        label, rejected = (field.to(scores.device) for field in self.decision[:2])
        # Earlier processors may prefer another token, which the head has not vouched for. One
        # that leaves no choice, such as a forced language tag, makes no prediction to refuse.
        overruled = scores.gather(1, label) < scores.amax(1, keepdim=True)
        forced = (scores > -torch.inf).sum(1, keepdim=True) == 1
        self.refusing = ((rejected | overruled) & ~forced)[:, 0]
        token = torch.where(forced, scores.argmax(1, keepdim=True), label)
        return torch.full_like(scores, -torch.inf).scatter_(1, token, 0)

    def _stop(self, ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        self.refused |= self.running & self.refusing
        self.running &= ~self.refusing
        self.lengths += self.running
        self.running &= ~self.criteria(ids, scores, **kwargs)
        return ~self.running

    def run(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Completion:
        self.criteria, self.lengths = stopping_criteria, input_ids.new_zeros(len(input_ids))
        self.running, self.refused = self.lengths == 0, self.lengths != 0
        loop = getattr(model, GENERATION_MODES_MAPPING[GenerationMode.GREEDY_SEARCH])
        sequences = loop(
            input_ids,
            logits_processor=type(logits_processor)([*logits_processor, self._choose]),
            stopping_criteria=StoppingCriteriaList([self._stop]),
            generation_config=generation_config,
            synced_gpus=is_fsdp_managed_module(model) if self.synced is None else self.synced,
            **model_kwargs,
            **{READER: self},
        )
        ends = input_ids.shape[1] + self.lengths[:, None]
        sequences = sequences[:, : int(ends.max())]
        beyond = torch.arange(sequences.shape[1], device=ends.device) >= ends
        pads = [generation_config.pad_token_id, generation_config.eos_token_id, 0]
        pad = torch.as_tensor(next(pad for pad in pads if pad is not None)).flatten()[0]
        return Completion(sequences.masked_fill(beyond, int(pad)), self.lengths, self.refused)


def generate(
    model: nn.Module,
    input_ids: Tensor | None = None,
    *,
    cost: float | Tensor | None = None,
    **options: Any,
) -> Completion:
    """Greedy `model.generate(input_ids, **options)`, which stops each sequence before a refusal.

    `cost` is as in `decide`.
    """
    inner = rejecting_model(model)
    if not inner.can_generate():
        raise TypeError(f"{type(inner).__name__} does not generate; use decide")
    for name, value in _FIXED.items():
        if options.get(name) not in (None, value):
            raise ValueError(
                f"{name}={options[name]!r} does not apply: generation with rejection is greedy, "
                "and returns a Completion once it has stopped"
            )
    mask = options.get("attention_mask")
    if mask is not None and not inner.config.is_encoder_decoder and not mask[:, -1].all():
        raise ValueError(
            "the prompts are padded on the right; set the tokenizer's padding_side='left'"
        )
    if input_ids is not None:
        options["input_ids"] = input_ids
    if "tokenizer" in options and (strings := options.pop("stop_strings", None)):
        # Transformers withholds the tokenizer from a loop that is not its own.
        stop = StopStringCriteria(options["tokenizer"], strings)
        options["stopping_criteria"] = [*(options.get("stopping_criteria") or []), stop]
    decoding = _Decoding(cost, options.pop("synced_gpus", None))
    with evaluating(model):
        return unwrap_model(model).generate(  # type: ignore[operator]
            **(options | _FIXED), disable_compile=True, custom_generate=decoding.run
        )
