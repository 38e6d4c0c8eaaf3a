"""Calibrating a Transformers model, and generating with it."""

import pytest
import tiny_models as tiny
import torch
import transformers as hf
from tiny_models import WORDS, assert_same_decisions, batch, pair

from reject_ops import RejectHead, accepted_error
from reject_ops.transformers import calibrate, decide, generate


def rows_of(model, batches):
    """The hidden states and next tokens, for a head outside the model."""
    inputs = {key: torch.cat([each[key] for each in batches]) for key in batches[0]}
    hidden = model.model(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state
    return hidden[:, :-1].detach(), inputs["labels"][:, 1:]


@pytest.mark.parametrize("named", [False, True])
def test_calibration_is_the_heads_with_each_sequence_as_a_group(named):
    plain, model = pair("llama")
    batches = list(tiny.easy_batches(plain, "llama", rows=120))
    hidden, target = rows_of(plain, batches)
    groups = torch.arange(360)
    if named:
        groups = groups // 2
        batches = [b | {"groups": g} for b, g in zip(batches, groups.split(120), strict=True)]
    calibrate(model, iter(batches), accepted_error=0.1)
    head = RejectHead.from_linear(plain.lm_head, 0.3)
    head.calibrate(hidden, target, accepted_error=0.1, groups=groups[:, None].expand_as(target))
    inputs = next(tiny.easy_batches(plain, "llama", rows=400))
    decision, (hidden, target) = decide(model, **inputs), rows_of(plain, [inputs])
    torch.testing.assert_close(decision.margin[:, :-1], head(hidden).margin, rtol=0, atol=1e-3)
    assert accepted_error(head(hidden), target) < 0.1 and model.training


@pytest.mark.parametrize("name", ["gemma2", "bart", "bert-tokens", "llama-classifier", "vit"])
def test_a_coverage_goal_is_met_on_the_rows_that_the_loss_counts(name):
    _, model = pair(name)
    calibrate(model.eval(), [inputs := batch(name, 40)], coverage=0.25)
    decision, target = model(**inputs).logits
    answered = ~decision.rejected[target != -100]
    assert answered.sum() == -(-len(answered) // 4)


def test_calibration_works_under_trainers_autocast(tmp_path):
    _, model = pair("llama")
    tiny.trainer(model, tmp_path, tiny.examples("llama"), bf16=True, learning_rate=0.0).train()
    calibrate(model, batches := list(tiny.easy_batches(model, "llama", 1, 100)), coverage=0.5)
    decision, target = model.eval()(**batches[0]).logits
    assert decision.rejected[target != -100].float().mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("batches", "goal", "message"),
    [
        ([], {}, "empty"),
        (batch("gpt2"), {}, "one batch"),
        ([{"input_ids": torch.ones(1, 2).long()}], {}, "labels"),
        ([batch("gpt2") | {"groups": [0]}], {}, "groups"),
        ([batch("gpt2") | {"groups": [0] * 4}, batch("gpt2")], {}, "groups"),
        ([None], {"accepted_error": 5}, "accepted_error"),
    ],
)
def test_a_bad_calibration_changes_nothing(batches, goal, message):
    model = tiny.calibrated(pair("gpt2")[1], "gpt2")
    want = decide(model, **batch("gpt2"))
    with pytest.raises((TypeError, ValueError), match=message):
        calibrate(model, batches, **goal)
    assert_same_decisions(decide(model, **batch("gpt2")), want)


def test_decisions_are_made_without_dropout():
    model = tiny.add_rejection(tiny.stock("gpt2", resid_pdrop=0.5), 0.3)
    assert_same_decisions(decide(model, **batch("gpt2")), decide(model, **batch("gpt2")))
    assert model.transformer.h[0].mlp.dropout.training


def prompts(name):
    """Padded on the left."""
    return {key: batch(name, 8)[key].flip(1) for key in ("input_ids", "attention_mask")}


def one_by_one(model, prompt, limit, end):
    """The new tokens, and whether a refusal stopped them: with no cache, padding or batch."""
    tokens = []
    while len(tokens) < limit and end not in tokens:
        if model.config.is_encoder_decoder:
            so_far = torch.tensor([[model.config.decoder_start_token_id, *tokens]])
            decision = decide(model, input_ids=prompt[None], decoder_input_ids=so_far)
        else:
            decision = decide(model, input_ids=torch.tensor([[*prompt, *tokens]]))
        if decision.rejected[0, -1]:
            return tokens, True
        tokens.append(int(decision.label[0, -1]))
    return tokens, False


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "granite", "t5"])
@pytest.mark.parametrize("has_end", [False, True])
def test_each_sequence_stops_before_its_first_refusal(name, has_end):
    model, inputs = tiny.with_learnt_term(pair(name)[1]), prompts(name)
    own = model.eval().generate(**inputs, max_new_tokens=4, eos_token_id=None)
    labelled = inputs | {"labels": own[:, 1:].contiguous()} if name == "t5" else batch(name, 40)
    calibrate(model, [labelled], coverage=0.7)
    rows = [ids[mask.bool()] for ids, mask in zip(*inputs.values(), strict=True)]
    unended = [one_by_one(model, row, 4, None) for row in rows]
    end = max(unended, key=lambda found: len(found[0]))[0][0] if has_end else None
    want = [one_by_one(model, row, 4, end) for row in rows]
    assert len({len(tokens) for tokens, _ in unended}) > 1
    completion = generate(model, **inputs, max_new_tokens=4, eos_token_id=end)
    assert [tokens.tolist() for tokens in completion.new_tokens()] == [t for t, _ in want]
    assert completion.refused.tolist() == [refused for _, refused in want]
    start = 1 if name == "t5" else 7
    for sequence, length in zip(completion.sequences, completion.lengths, strict=True):
        assert not sequence[start + length :].any()


@pytest.mark.parametrize("name", ["gemma2", "bart"])
def test_with_no_refusal_it_is_the_stock_search_at_one_product_a_token(name):
    (plain, model), options = pair(name), prompts(name) | {"max_new_tokens": 5}
    with tiny.Shapes() as theirs:
        want = plain.eval().generate(**options)
    with tiny.Shapes() as ours:
        completion = generate(model, **options, cost=1.0)
    assert torch.equal(completion.sequences, want) and not completion.refused.any()
    assert ours.products(WORDS) == theirs.products(WORDS) == 5
    assert ours.products(tiny.WIDTH) == theirs.products(tiny.WIDTH)
    lookups = [[s for op, s in each.made if "embedding" in op] for each in (ours, theirs)]
    assert lookups[0] == lookups[1] and lookups[0][-1][-2] == 1  # so the cache is in use
    assert torch.equal(model.eval().generate(**options), want)


def test_a_refusal_at_once_leaves_the_prompt():
    completion = generate(pair("llama")[1], **prompts("llama"), max_new_tokens=3, cost=0.0)
    assert torch.equal(completion.sequences, prompts("llama")["input_ids"])
    assert completion.refused.all() and not any(map(len, completion.new_tokens()))


def test_a_token_that_the_head_did_not_choose_is_never_shown_unless_forced():
    model, options = pair("llama")[1], {"max_new_tokens": 1, "cost": 1.0}
    prompt = prompts("llama")["input_ids"][:1]
    best = int(generate(model, prompt, **options).sequences[0, -1])
    assert generate(model, prompt, suppress_tokens=[best], **options).refused.all()
    forced = generate(model, prompt, max_new_tokens=1, cost=0.0, forced_eos_token_id=2)
    assert forced.new_tokens()[0].tolist() == [2] and not forced.refused.any()


def test_a_stopping_criterion_is_no_refusal():
    stop = hf.StoppingCriteriaList([lambda ids, _: torch.arange(8) + 8 <= ids.shape[1]])
    options = {"max_new_tokens": 3, "cost": 1.0, "stopping_criteria": stop, "eos_token_id": None}
    completion = generate(pair("llama")[1], **prompts("llama"), **options)
    assert completion.lengths.tolist() == [1, 2, *[3] * 6] and not completion.refused.any()


@pytest.mark.parametrize("option", [{"do_sample": True}, {"num_beams": 2}, {"streamer": print}])
def test_other_searches_are_refused(option):
    with pytest.raises(ValueError, match="greedy"):
        generate(pair("llama")[1], **prompts("llama"), **option)


def test_prompts_padded_on_the_right_are_refused():
    ids = torch.tensor([[1, 2], [3, 0]])
    with pytest.raises(ValueError, match="padding_side"):
        generate(pair("gpt2")[1], ids, attention_mask=ids.ne(0).long(), max_new_tokens=2)
