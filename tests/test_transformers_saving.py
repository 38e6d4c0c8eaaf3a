"""Saving and loading a model with rejection, alone and with peft's adapters."""

import copy
import pickle
from pathlib import Path

import oracle
import pytest
import tiny_models as tiny
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from tiny_models import assert_close, assert_same_decisions, batch, gradients, pair, stock

from reject_ops import FromLogProb, chow
from reject_ops.transformers import (
    add_rejection,
    calibrate,
    decide,
    from_pretrained,
    generate,
    head_of,
)

pytestmark = pytest.mark.filterwarnings("error:Found .* adapter keys")

IN_A_NEW_PROCESS = """
import sys, pathlib, torch, transformers
folders = sorted(pathlib.Path().glob("*/"))
saved = [torch.load(folder / "results.pt") for folder in folders]
for folder, (name, inputs, logits, _) in zip(folders, saved):
    plain = getattr(transformers, name).from_pretrained(folder)
    assert torch.equal(plain(**inputs).logits, logits), folder
assert len(folders) == 4 and "reject_ops" not in sys.modules
from reject_ops.transformers import calibrate, decide, from_pretrained
for folder, (_, inputs, _, decision) in zip(folders, saved):
    found = tuple(decide(from_pretrained(folder), **inputs))
    torch.testing.assert_close(found, decision, rtol=0, atol=0)
"""


def test_a_new_process_loads_the_same_decisions_or_the_plain_model(tmp_path):
    cases = {"gpt2": torch.bfloat16, "t5": torch.float32, "bert": torch.float16}
    for name, dtype in (cases | {"vit": torch.float32}).items():
        model = tiny.calibrated(pair(name)[1].eval(), name).to(dtype)
        model.save_pretrained(tmp_path / name, max_shard_size="8KB" if name == "t5" else "1GB")
        inputs = tiny.unlabelled(model, batch(name, 16))
        decision = decide(model, **inputs)
        assert decision.rejected.any() and not decision.rejected.all()
        results = type(model).__name__, inputs, model(**inputs).logits, tuple(decision)
        torch.save(results, tmp_path / name / "results.pt")
    result = oracle.run_python(IN_A_NEW_PROCESS, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_the_settings_and_the_tying_are_kept(tmp_path):
    weight = torch.rand(tiny.WORDS)
    _, model = pair("gpt2", phi="gce", q=0.4, anchored=False, weight=weight, gradient_samples=9)
    head_of(tiny.with_learnt_term(model)).cost = 0.999
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path)
    assert head_of(loaded).gradient_samples == 9
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert loaded(**batch("gpt2")).loss == model(**batch("gpt2")).loss
    assert head_of(from_pretrained(tmp_path, dtype=torch.bfloat16)).cost == 0.999
    other = head_of(from_pretrained(tmp_path, cost=0.1, head_options={"weight": None}))
    assert other.cost == 0.1 and other.class_weight is None and other.reject.weight.any()


def test_a_head_option_in_the_wrong_place_is_named_before_anything_is_read(tmp_path):
    with pytest.raises(TypeError, match=r"head_options=\{'gradient_samples'"):
        from_pretrained(tmp_path, gradient_samples=8)
    with pytest.raises(TypeError, match="did you mean 'anchored'"):
        from_pretrained(tmp_path, head_options={"anchor": False})


def test_a_function_must_be_given_again(tmp_path):
    pair("gpt2", phi=(phi := FromLogProb(torch.square)))[1].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="phi was a function"):
        from_pretrained(tmp_path)
    assert head_of(from_pretrained(tmp_path, head_options={"phi": phi})).phi == phi


def test_a_plain_folder_gets_a_zero_reject_layer_once_given_a_cost(tmp_path):
    stock("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="pass cost"):
        from_pretrained(tmp_path)
    assert not any(p.any() for p in head_of(from_pretrained(tmp_path, cost=0.3)).parameters())


def test_resizing_drops_the_calibration_with_a_warning_and_still_saves(tmp_path):
    model = tiny.calibrated(pair("gpt2")[1], "gpt2")
    with pytest.warns(UserWarning, match="calibrate again"):
        model.resize_token_embeddings(70, mean_resizing=False)
    model.save_pretrained(tmp_path)
    inputs = batch("gpt2")
    assert_same_decisions(decide(from_pretrained(tmp_path), **inputs), decide(model, **inputs))


ADAPTERS = {
    "attention": ("llama", {"task_type": "CAUSAL_LM", "target_modules": ["q_proj"]}),
    "all-linear": ("gemma2", {"target_modules": "all-linear"}),
    "output layer": ("granite", {"task_type": "CAUSAL_LM", "target_modules": ["lm_head"]}),
    "seq2seq": ("t5", {"task_type": "SEQ_2_SEQ_LM", "target_modules": ["q"]}),
    "classifier": ("roberta", {"task_type": "SEQ_CLS", "target_modules": ["query"]}),
    "prompt": ("llama", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}),
}


def adapted(model, options):
    torch.manual_seed(0)
    if "num_virtual_tokens" in options:
        return get_peft_model(model, PromptTuningConfig(**options))
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **options))


def has_matrix(folder):
    saved = load_file(folder / "adapter_model.safetensors").values()
    return any(x.shape[1:] == (tiny.WIDTH,) and len(x) >= tiny.WORDS for x in saved)


def base(name, folder, **changes):
    (model := stock(name, **changes)).save_pretrained(folder / "base")
    return type(model).from_pretrained(folder / "base")


@pytest.mark.parametrize("rejection_first", [True, False])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_trains_and_carries_the_head(adapter, rejection_first, tmp_path):
    name, options = ADAPTERS[adapter]
    plain, inputs = base(name, tmp_path), batch(name)
    if rejection_first:
        model = adapted(add_rejection(copy.deepcopy(plain), 0.3), options)
    else:
        model = add_rejection(adapted(copy.deepcopy(plain), options), 0.3)
    found, want = gradients(model, inputs), gradients(adapted(plain, options), inputs)
    assert_close(found, want)
    if adapter != "prompt" or not rejection_first:
        assert sorted(key.rpartition(".")[2] for key in found.keys() - want) == ["bias", "weight"]

    batches = [batch(name, 40, seed=seed) for seed in range(3)]
    tiny.calibrate(tiny.with_learnt_term(model), batches, coverage=0.5)
    model.save_pretrained(tmp_path / "adapter")
    assert not has_matrix(tmp_path / "adapter")
    again = add_rejection(base(name, tmp_path), 0.3)
    labels = {"num_labels": tiny.CLASSES} if adapter == "classifier" else {}
    for loaded in (
        from_pretrained(tmp_path / "adapter", **labels),
        PeftModel.from_pretrained(again, tmp_path / "adapter"),
    ):
        assert_same_decisions(decide(loaded, **inputs), decide(model, **inputs))


ON_BOTH = {"task_type": "CAUSAL_LM", "target_modules": ["embed_tokens", "lm_head"]}
ON_OUTPUT = ADAPTERS["output layer"][1]


def with_adapted_output(name, **options):
    """The stock model with LoRA on its output layer, and one whose head has room for a few rows."""
    plain, model = pair(name, cost=0.7, scratch_bytes=8000)
    options |= {"target_modules": ["lm_head"]}
    return adapted(plain, options), adapted(model, options)


@pytest.mark.parametrize(("name", "options"), [("gemma2", {}), ("t5", {"use_dora": True})])
def test_an_adapted_output_layer_makes_a_few_rows_of_logits_at_a_time(name, options, monkeypatch):
    (plain, model), inputs = with_adapted_output(name, **options), batch(name, 8)
    want = gradients(plain, inputs)
    decision = chow(plain(**inputs).logits.softmax(-1), 0.7, dim=-1)
    rows, forward = [], type(model.lm_head).forward

    def counted(layer, input):
        rows.append(input.shape[:-1].numel())
        return forward(layer, input)

    monkeypatch.setattr(type(model.lm_head), "forward", counted)
    assert_close(gradients(model, inputs), want)
    torch.testing.assert_close(tuple(decide(model, **inputs)), tuple(decision), rtol=0, atol=2e-5)
    model.eval()(**inputs)
    assert max(rows) < inputs["labels"].numel() / 2
    prompts = {"input_ids": inputs["input_ids"][:, :3].repeat(5, 1), "max_new_tokens": 1}
    assert torch.equal(generate(model, **prompts, cost=1.0).sequences, plain.generate(**prompts))


def test_an_adapted_output_layer_takes_a_separate_bias():
    plain, model = with_adapted_output("bart")
    assert_close(gradients(model, batch("bart")), gradients(plain, batch("bart")))


def test_an_adapted_output_layer_compiles_to_one_graph():
    torch.compiler.reset()
    (plain, model), inputs = with_adapted_output("llama"), batch("llama", 1, 10)
    model.compile(backend="eager", fullgraph=torch.__version__ >= "2.13")
    assert_close(gradients(model, inputs), gradients(plain, inputs))


@pytest.mark.parametrize(("tied", "options"), [(True, ON_OUTPUT), (False, ON_BOTH)])
def test_trainers_checkpoints_hold_no_vocabulary_matrix(tied, options, tmp_path):
    model = adapted(add_rejection(base("llama", tmp_path, tie_word_embeddings=tied), 0.3), options)
    model, inputs = pickle.loads(pickle.dumps(model)), batch("llama")
    tiny.trainer(model, tmp_path, tiny.examples("llama"), save_strategy="epoch").train()
    folder = tmp_path / "checkpoint-1"
    assert not has_matrix(folder)
    assert_same_decisions(decide(from_pretrained(folder), **inputs), decide(model, **inputs))
    model.save_pretrained(folder, save_embedding_layers=True)
    assert has_matrix(folder)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("change", ["resized", "edited", "trained"])
def test_a_matrix_that_differs_from_the_base_models_is_saved(change, tied, tmp_path):
    model, inputs = base("llama", tmp_path, tie_word_embeddings=tied), batch("llama")
    if change == "resized":
        model.resize_token_embeddings(tiny.WORDS + 3, mean_resizing=False)
        inputs["input_ids"][:, 0] = tiny.WORDS + 2
    if change == "edited":
        model.lm_head.weight.data[7, 0] += 1e-3
    model = add_rejection(adapted(model, ON_OUTPUT), 0.3)
    if change == "trained":
        model.lm_head.base_layer.requires_grad_()
        tiny.trainer(model, tmp_path, tiny.examples("llama")).train()
    model.save_pretrained(tmp_path / "adapter")
    loaded = from_pretrained(tmp_path / "adapter")
    assert_same_decisions(decide(loaded, **inputs), decide(model, **inputs))


def test_a_resized_matrix_that_peft_alone_lost_is_named(tmp_path):
    (model := base("llama", tmp_path)).resize_token_embeddings(70, mean_resizing=False)
    adapted(model, ON_OUTPUT).save_pretrained(tmp_path / "adapter")
    with pytest.warns(UserWarning, match="random new rows"):
        from_pretrained(tmp_path / "adapter", cost=0.3)


def test_a_matrix_is_saved_if_there_is_no_base_model_to_compare_with(tmp_path):
    adapted(pair("llama")[1], ON_OUTPUT).save_pretrained(tmp_path)
    assert has_matrix(tmp_path)


@pytest.mark.parametrize("is_trainable", [False, True])
def test_a_loaded_adapter_is_frozen_or_trains_on_as_it_was(is_trainable, tmp_path):
    name, options = ADAPTERS["attention"]
    model = tiny.with_learnt_term(adapted(add_rejection(base(name, tmp_path), 0.3), options))
    model.save_pretrained(folder := tmp_path / "adapter")
    again = add_rejection(base(name, tmp_path), 0.3)
    for loaded in (
        from_pretrained(folder, is_trainable=is_trainable),
        PeftModel.from_pretrained(again, folder, is_trainable=is_trainable),
    ):
        assert any(p.requires_grad for p in loaded.parameters()) == is_trainable
        if is_trainable:
            torch.testing.assert_close(*(gradients(x, batch(name)) for x in (loaded, model)))


def test_merging_keeps_the_head_and_disabling_sets_it_aside(tmp_path):
    name, options = ADAPTERS["output layer"]
    model, inputs = adapted(pair(name)[1], options), batch(name)
    want = decide(tiny.calibrated(model, name), **inputs)
    with model.disable_adapter():
        assert_same_decisions(decide(model, **inputs), decide(pair(name)[1], **inputs))
    prompt = {"input_ids": inputs["input_ids"][:1], "max_new_tokens": 3, "cost": 1.0}
    completion = generate(model, **prompt)
    model.merge_and_unload().save_pretrained(tmp_path)
    merged = from_pretrained(tmp_path)
    torch.testing.assert_close(tuple(decide(merged, **inputs)), tuple(want), rtol=0, atol=1e-3)
    torch.testing.assert_close(generate(merged, **prompt), completion)


def test_each_adapter_has_its_own_calibration():
    name, options = ADAPTERS["attention"]
    model, inputs = adapted(pair(name)[1], options), batch(name)
    want = decide(tiny.calibrated(model, name), **inputs)
    model.add_adapter("second", LoraConfig(**options))
    model.set_adapter("second")
    tiny.calibrate(model, [inputs], coverage=1.0)
    assert decide(model, **inputs).rejected.sum() < want.rejected.sum()
    assert "reject_head" in model.peft_config["second"].modules_to_save
    model.set_adapter("default")
    assert_same_decisions(decide(model, **inputs), want)
    with pytest.raises(ValueError, match="cannot mix adapters"):
        model.eval()(**inputs, adapter_names=["default", "second"] * 2)


def test_an_adapter_saved_without_a_head_loads(tmp_path):
    name, options = ADAPTERS["attention"]
    adapted(base(name, tmp_path), options).save_pretrained(tmp_path / "adapter")
    model = PeftModel.from_pretrained(pair(name)[1], tmp_path / "adapter")
    loaded = from_pretrained(tmp_path / "adapter", cost=0.3)
    assert_same_decisions(decide(loaded, **batch(name)), decide(model, **batch(name)))


@pytest.mark.parametrize("rejection_first", [True, False])
def test_transformers_own_add_adapter_carries_the_head(rejection_first, tmp_path):
    name, options = ADAPTERS["output layer"]
    model = base(name, tmp_path)
    steps = [lambda: add_rejection(model, 0.3), lambda: model.add_adapter(LoraConfig(**options))]
    for step in steps if rejection_first else reversed(steps):
        step()
    assert head_of(model).reject.weight.requires_grad
    tiny.calibrated(model, name).save_pretrained(tmp_path / "adapter")
    assert not has_matrix(tmp_path / "adapter")
    loaded = from_pretrained(tmp_path / "adapter")
    assert_same_decisions(decide(loaded, **batch(name)), decide(model, **batch(name)))


def test_trainer_resumes_an_adapter_with_its_head(tmp_path):
    name, options = ADAPTERS["attention"]
    models = [adapted(pair(name)[1], options) for _ in range(2)]
    tiny.with_learnt_term(models[0])
    for model, resume in zip(models, [None, str(Path(tmp_path, "checkpoint-1"))], strict=True):
        saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        tiny.trainer(model, tmp_path, tiny.examples(name), **saving).train(resume)
    assert_same_decisions(*(decide(model, **batch(name)) for model in models))


def test_a_new_cost_warns_that_a_calibrated_goal_still_decides(tmp_path):
    _, model = pair("gpt2")
    inputs = batch("gpt2")
    with pytest.raises(ValueError, match="DataLoader"):
        calibrate(model, [{name: value[0] for name, value in inputs.items()}], coverage=0.5)
    calibrate(model, [inputs], coverage=0.5)
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="calibrated to a goal"):
        assert head_of(from_pretrained(tmp_path, cost=0.9)).has_goal
