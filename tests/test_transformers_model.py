"""add_rejection: the loss, the decisions, what is refused, and what the head follows."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import tiny_models as tiny
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate import dispatch_model
from tiny_models import MODELS, WORDS, assert_close, batch, gradients, pair, stock, unlabelled

from reject_ops import chow, reject_loss
from reject_ops.transformers import add_rejection, decide, head_of


@pytest.mark.parametrize("name", MODELS)
def test_a_new_head_gives_the_stock_gradients(name):
    plain, model = pair(name)
    assert_close(gradients(model, batch(name)), gradients(plain, batch(name)))


@pytest.mark.parametrize("name", MODELS)
def test_without_labels_nothing_changes_and_a_new_head_is_chows_rule(name):
    plain, model = pair(name, cost=0.7)
    inputs = unlabelled(plain, batch(name))
    logits = plain.eval()(**inputs).logits
    assert torch.equal(model.eval()(**inputs).logits, logits)
    for cost in (None, 0.4):
        decision = decide(model, **inputs, cost=cost)
        want = chow(logits.softmax(-1), cost or 0.7, dim=-1)
        torch.testing.assert_close(tuple(decision), tuple(want), rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["gemma2", "granite", "mixtral"])
@pytest.mark.parametrize("items", [None, 40, torch.tensor(40)])
def test_the_loss_is_ours_on_shifted_labels_with_the_auxiliary_loss(name, items):
    plain, model = pair(name)
    inputs, reject = batch(name), head_of(tiny.with_learnt_term(model)).reject
    want = plain(**inputs, output_hidden_states=True)
    logits, target = want.logits[:, :-1], inputs["labels"][:, 1:]
    term = reject(want.hidden_states[-1][:, :-1])[..., 0] / math.sqrt(tiny.WIDTH) + math.log(0.7)
    rows = torch.cat([logits, (logits.logsumexp(-1) + term)[..., None]], -1)
    loss = reject_loss(rows, target, 0.3, dim=-1, reduction="sum")
    loss = loss / (items or (target != -100).sum())
    if name == "mixtral":
        loss = loss + plain.router_aux_loss_coef * want.aux_loss
    output = model(**inputs, num_items_in_batch=items)
    torch.testing.assert_close(output.loss, loss)
    assert type(output) is type(want) and output.logits is None


def test_labels_by_position_shift_labels_and_tuples_are_served():
    _, model = pair("llama")
    inputs = batch("llama")
    ids, mask, labels = inputs.values()
    want, shifted = model(**inputs).loss, F.pad(labels[:, 1:], (0, 1), value=-100)
    assert model(ids, mask, None, None, None, labels).loss == want
    assert model.forward(**inputs, return_dict=False)[0] == want
    assert model(ids, mask, labels=ids, shift_labels=shifted).loss == want


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "granite", "t5", "bart", "bert-masked"])
def test_no_logits_are_made(name):
    def has_logits(call):
        with tiny.Shapes() as shapes:
            call()
        return any(s[-1:] == (WORDS,) and s.numel() >= 28 * WORDS for _, s in shapes.made)

    (plain, model), inputs = pair(name), batch(name)
    assert has_logits(lambda: plain(**inputs))
    assert not has_logits(lambda: model(**inputs).loss.backward())
    assert not has_logits(lambda: model.eval()(**inputs))
    assert not has_logits(lambda: decide(model, **inputs))


def test_head_options_reach_the_loss():
    _, model = pair("llama", phi="gce", q=0.5, anchored=False)
    inputs, head = batch("llama"), head_of(tiny.with_learnt_term(model))
    hidden = model.model(inputs["input_ids"]).last_hidden_state[:, :-1]
    rows = torch.cat([model.lm_head(hidden), head.reject(hidden)], -1)
    head.cost = 0.2
    want = reject_loss(rows, inputs["labels"][:, 1:], 0.2, dim=-1, phi="gce", q=0.5)
    torch.testing.assert_close(model(**inputs).loss, want)


def test_a_sampled_gradient_has_the_exact_loss():
    (_, exact), (_, sampled) = pair("granite"), pair("granite", gradient_samples=2)
    inputs = batch("granite")
    torch.testing.assert_close(sampled(**inputs).loss, exact(**inputs).loss)
    found = [gradients(each, inputs)["lm_head.weight"] for each in (exact, sampled)]
    assert not torch.allclose(*found, atol=1e-4)


def llama_that(change):
    class Changed(hf.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **_):
            logits = change(self, self.model(input_ids).last_hidden_state)
            loss = None if labels is None else self.loss_function(logits, labels, WORDS)
            return hf.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    return Changed(stock("llama").config)


def test_scales_caps_and_biases_are_followed_in_any_order_that_is_exact():
    bias = torch.randn(WORDS)
    plain = llama_that(lambda m, h: 2 * (0.5 * m.lm_head(h).float() + bias).tanh()[..., :, :] / 0.5)
    model = add_rejection(copy.deepcopy(plain), 0.3)
    assert_close(gradients(model, batch("llama")), gradients(plain, batch("llama")))


def hidden_scale(model, hidden):
    logits = model.lm_head(hidden)
    return logits * 2 if isinstance(logits, torch.Tensor) else logits


def with_loss(loss):
    model = stock("llama")
    model.loss_function = lambda logits, labels, **_: loss(logits.view(-1, WORDS), labels.view(-1))
    return model


REFUSED = {
    "applies relu": lambda: llama_that(lambda m, h: m.lm_head(h).relu()),
    "not a positive number": lambda: llama_that(lambda m, h: m.lm_head(h) * -1),
    "other than a bias": lambda: llama_that(lambda m, h: m.lm_head(h).tanh() + torch.ones(WORDS)),
    "choice of classes": lambda: llama_that(lambda m, h: m.lm_head(h)[..., torch.arange(WORDS)]),
    "not the whole output": lambda: llama_that(lambda m, h: h @ m.lm_head.weight.T),
    "logits differ": lambda: llama_that(hidden_scale),
    "applies logsumexp": lambda: with_loss(lambda z, y: torch.logsumexp(z, -1).mean()),
    "smoothed": lambda: with_loss(lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1)),
    "2 cross entropies": lambda: with_loss(lambda *a: F.cross_entropy(*a) + F.cross_entropy(*a)),
    "one output": lambda: stock("bert", num_labels=1),
    "problem_type": lambda: stock("bert", problem_type="multi_label_classification"),
    "takes no labels": lambda: stock("llama").model,
    "already": lambda: pair("llama")[1],
}


def snapshot(model):
    modules = [(n, type(m), m.training, len(m._forward_hooks)) for n, m in model.named_modules()]
    return modules, model.config.to_dict(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("reason", REFUSED)
def test_a_model_that_cannot_be_served_exactly_is_refused_and_left_as_it_was(reason):
    model = REFUSED[reason]()
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"cannot add rejection to .*{reason}"):
        add_rejection(model, 0.3)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("options", "error"),
    [({"cost": 2.0}, ValueError), ({"softcap": 3.0}, TypeError), ({"phi": "no"}, ValueError)],
)
def test_bad_options_change_nothing(options, error):
    model = stock("bert")
    before = snapshot(model)
    with pytest.raises(error, match=next(iter(options))):
        add_rejection(model, **{"cost": 0.3} | options)
    assert snapshot(model) == before


def test_a_misspelt_option_is_named_with_the_likely_one():
    with pytest.raises(TypeError, match="'gradient_sample'; did you mean 'gradient_samples'"):
        add_rejection(stock("gpt2"), 0.3, gradient_sample=8)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_float_labels_are_named_and_change_nothing(name):
    model, inputs = pair(name)[1], batch(name)
    before = snapshot(model)
    with pytest.raises(TypeError, match=r"labels must be class indices.*float32"):
        model(**inputs | {"labels": inputs["labels"].float()})
    assert snapshot(model) == before


def test_training_on_the_logits_works_as_before_with_a_warning():
    (plain, model), ids = pair("llama"), batch("llama")["input_ids"]
    plain(ids).logits.square().sum().backward()
    loss = model(ids).logits.square().sum()
    with pytest.warns(UserWarning, match="reject head takes no part"):
        loss.backward()
    assert torch.equal(model.lm_head.weight.grad, plain.lm_head.weight.grad)


def test_attaching_leaves_modes_the_configuration_and_the_generator_alone():
    model = stock("bert")
    model.dropout.eval()
    _, *before = snapshot(model)
    _, *after = snapshot(add_rejection(model, 0.3))
    assert after == before and model.bert.training and not model.dropout.training


def test_other_things_than_rejecting_models_are_named():
    with pytest.raises(TypeError, match="Transformers or peft model"):
        add_rejection(torch.nn.Linear(2, 2), 0.3)
    with pytest.raises(TypeError, match="call add_rejection"):
        decide(stock("llama"), **batch("llama"))


def test_other_inputs_need_a_sample():
    sizes = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [3], "num_labels": 3}
    model = hf.Wav2Vec2ForSequenceClassification(hf.Wav2Vec2Config(**tiny.SIZES, **sizes))
    with pytest.raises(ValueError, match="sample_inputs"):
        add_rejection(model, 0.3)
    inputs = {"input_values": torch.randn(2, 40)}
    add_rejection(model, 0.3, sample_inputs=inputs)
    assert torch.equal(decide(model, **inputs).label, model.eval()(**inputs).logits.argmax(-1))


def test_a_training_batch_serves_as_the_sample_of_a_speech_model():
    sizes = {"num_mel_bins": 4, "max_source_positions": 6, "decoder_start_token_id": 1}
    plain = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**tiny.BART, **sizes))
    inputs = {"input_features": torch.randn(4, 4, 12), "labels": batch("t5")["labels"]}
    model = add_rejection(copy.deepcopy(plain), 0.3, sample_inputs=inputs)
    assert_close(gradients(model, inputs), gradients(plain, inputs))


def test_a_vision_language_model_is_served():
    vision = tiny.ENCODER | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = hf.LlavaConfig(text_config=tiny.DECODER, vision_config=vision, image_token_index=1)
    plain, inputs = hf.LlavaForConditionalGeneration(config), batch("llama")
    inputs["input_ids"][:, :4], inputs["pixel_values"] = 1, torch.randn(4, 3, 8, 8)
    model = add_rejection(copy.deepcopy(plain), 0.3)
    assert_close(gradients(model, inputs), gradients(plain, inputs))


def test_a_loss_that_changes_later_is_refused_then():
    _, model = pair("bert")
    model.config.problem_type = "multi_label_classification"
    with pytest.raises(ValueError, match="binary_cross_entropy"):
        model(**batch("bert") | {"labels": torch.ones(4, tiny.CLASSES).long()})


def test_a_forward_that_bypasses_the_head_is_refused():
    plain, model = pair("llama")
    model.forward = lambda input_ids, labels, **_: plain(input_ids, labels=labels)
    with pytest.raises(ValueError, match="replaced this model's forward"):
        model(**batch("llama"))


def test_what_a_forward_notes_on_its_model_is_kept():
    def counting(model, hidden):
        model.calls = getattr(model, "calls", 0) + 1
        return model.lm_head(hidden)

    model = add_rejection(llama_that(counting), 0.3)
    before = model.calls
    model(**batch("llama"))
    assert model.calls == before + 1


def test_the_head_follows_a_resized_vocabulary():
    plain, model = pair("llama")
    for each in (plain, model):
        torch.manual_seed(0)
        each.resize_token_embeddings(WORDS + 9, mean_resizing=False)
    inputs = batch("llama")
    inputs["labels"][0, 2] = WORDS + 8
    assert_close(gradients(model, inputs), gradients(plain, inputs))


def test_hooks_on_the_output_layer_take_part():
    plain, model = pair("bart")
    for each in (plain, model):
        each.lm_head.register_forward_hook(lambda _, __, logits: logits.sin())
    assert_close(gradients(model, batch("bart")), gradients(plain, batch("bart")))


def test_a_model_with_a_device_map_is_served():
    def dispatched():
        return dispatch_model(stock("llama"), {"": "cpu"}, force_hooks=True)

    found = gradients(add_rejection(dispatched(), 0.3), batch("llama"))
    assert "reject_head.reject.weight" in found
    assert_close(found, gradients(dispatched(), batch("llama")))


def test_initialising_leaves_the_reject_layer_at_zero():
    _, model = pair("gpt2")
    model.post_init()
    model.apply(model._init_weights)
    assert not any(p.any() for p in head_of(model).parameters())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_its_own_head(clone):
    _, model = pair("gpt2")
    inputs, other = batch("gpt2"), clone(model)
    want = model(**inputs).loss
    tiny.with_learnt_term(model).lm_head.weight.data.mul_(2)
    assert other(**inputs).loss == want != model(**inputs).loss


def test_threads_may_share_a_model():
    model = pair("llama")[1].eval()

    def call(seed):
        inputs = unlabelled(model, batch("llama", seed=seed))
        return decide(model, **inputs).margin if seed % 2 else model(**inputs).logits

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(call, range(24))), list(map(call, range(24))))


@pytest.mark.parametrize("name", ["gemma2", "bart", "llama-classifier"])
def test_it_compiles_once_and_to_one_graph_unless_the_loss_is_a_module(name):
    torch.compiler.reset()
    _, model = pair(name)
    whole = name != "bart" and torch.__version__ >= "2.13"
    compiled = torch.compile(tiny.with_learnt_term(model), fullgraph=whole, backend="aot_eager")
    want = {f"_orig_mod.{k}": v for k, v in gradients(model, batch(name)).items()}
    gradients(compiled, batch(name, seed=1))
    with torch.compiler.set_stance("fail_on_recompile"):
        found = gradients(compiled, batch(name))
    assert_close(found, want)
    if name == "gemma2":
        with torch.no_grad():
            outputs = [each.eval()(**batch(name)).logits for each in (compiled, model)]
        torch.testing.assert_close(*outputs, equal_nan=True)


def test_the_package_does_not_import_transformers():
    result = oracle.run_python("import sys, reject_ops; assert 'transformers' not in sys.modules")
    assert result.returncode == 0, result.stderr
