"""A model with rejection under Transformers' Trainer, in one process and in two."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models as tiny
import torch
from tiny_models import assert_close, batch, examples, pair, trainer

from reject_ops import report
from reject_ops.transformers import decide, decisions_in, head_of, metrics_for


def changes(model, folder, data, resume=None, **options):
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    trainer(model, folder, data, **options).train(resume)
    return {name: p.detach() - before[name] for name, p in model.named_parameters()}


def learnt(name):
    return tiny.with_learnt_term(pair(name)[1])


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert-tokens", "llama-classifier", "vit"])
def test_accumulation_gives_the_large_batchs_step(name, tmp_path):
    small = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    want = changes(learnt(name), tmp_path, examples(name))
    assert_close(changes(learnt(name), tmp_path, examples(name), **small), want)
    assert want["reject_head.reject.weight"].any()


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 2e-5),
        ({"gradient_checkpointing": True}, 2e-5),
        ({"torch_compile": True, "torch_compile_backend": "aot_eager"}, 2e-5),
        ({"bf16": True}, 2**-6),  # a few roundings to 8 bits
    ],
    ids=["plain", "checkpointing", "compiled", "bfloat16"],
)
def test_a_step_is_the_stock_models(options, tolerance, tmp_path):
    torch.compiler.reset()
    plain, model = pair("granite")
    uncompiled = {name: value for name, value in options.items() if "compile" not in name}
    want = changes(plain, tmp_path, examples("granite"), **uncompiled)
    assert_close(changes(model, tmp_path, examples("granite"), **options), want, tolerance)


def test_the_loss_stays_ours_when_accelerate_takes_its_autocast_off(tmp_path):
    _, model = pair("llama")
    run = trainer(model, tmp_path, examples("llama"), bf16=True)
    run.train()
    run.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert model.train()(**batch("llama")).logits is None


def test_resuming_continues_the_same_run(tmp_path):
    options = {"max_steps": 4, "per_device_train_batch_size": 2, "optim": "adamw_torch"}
    options |= {"save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
    whole, resumed = learnt("gpt2"), pair("gpt2")[1]
    changes(whole, tmp_path, examples("gpt2"), **options)
    changes(resumed, tmp_path, examples("gpt2"), str(tmp_path / "checkpoint-2"), **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def trimmed(rows):
    """Batches then differ in length, and Trainer pads what it gathers."""
    inputs = torch.utils.data.default_collate(rows)
    length = int(inputs["attention_mask"].sum(1).max())
    return {k: v[:, :length].contiguous() if v.dim() == 2 else v for k, v in inputs.items()}


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "t5", "bert-tokens", "bert"])
def test_evaluation_gives_decisions_and_metrics(name, tmp_path):
    model, inputs = learnt(name), batch(name, 7)
    head_of(model).cost = 0.6
    run = trainer(model, tmp_path, metrics=metrics_for(model), collator=trimmed)
    output = run.predict(examples(name, 7))
    decision, target = decisions_in(output.predictions)
    want, labels = decide(model, **inputs), inputs["labels"]
    if name in ("gpt2", "mixtral"):
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    assert torch.equal(target, labels)
    for got, field in zip(decision, want, strict=True):
        counted = labels != -100
        torch.testing.assert_close(got[counted], field[counted], rtol=0, atol=1e-4)
    summary = report(want, labels, 0.6)
    assert output.metrics["test_risk"] == pytest.approx(summary.risk)
    assert output.metrics["test_coverage"] == pytest.approx(1 - summary.reject_rate)
    assert run.evaluate(examples(name, 7))["eval_risk"] == pytest.approx(summary.risk)


@pytest.mark.parametrize("name", ["gpt2", "vit"])
def test_options_that_withhold_the_labels_are_refused_before_a_step(name, tmp_path):
    model = learnt(name)
    with pytest.raises(ValueError, match=r"label_smoothing_factor.*label_smoothing=0.1"):
        trainer(model, tmp_path, examples(name), label_smoothing_factor=0.1).train()
    run = trainer(model, tmp_path, examples(name))
    run.compute_loss_func = lambda outputs, *_, **__: outputs.logits.sum()
    with pytest.raises(ValueError, match="compute_loss_func"):
        run.train()
    torch.testing.assert_close(model.train().state_dict(), learnt(name).state_dict())


def test_metrics_say_why_there_are_no_decisions(tmp_path):
    model = learnt("bert")
    run = trainer(model, tmp_path, metrics=metrics_for(model), label_smoothing_factor=0.1)
    with pytest.raises(TypeError, match="label_smoothing_factor"):
        run.evaluate(examples("bert"))


def test_two_processes_match_one(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, Path(__file__).with_name("transformers_ranks.py"), tmp_path]
    with (tmp_path / "log").open("w") as log:
        ranks = [environment | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
        processes = [subprocess.Popen(command, stdout=log, stderr=log, env=env) for env in ranks]
        try:
            codes = [process.wait(timeout=150) for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert codes == [0, 0], (tmp_path / "log").read_text()
