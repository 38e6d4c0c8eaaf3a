"""What each rank runs for test_transformers_trainer.py. Every check compares with one process."""

import sys

import pytest
import tiny_models as tiny
import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from test_transformers_saving import with_adapted_output
from test_transformers_trainer import learnt, trimmed
from tiny_models import assert_close, batch, examples, gradients, trainer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from reject_ops import zero_one_c_risk
from reject_ops._core.tracing import whole
from reject_ops.transformers import (
    add_rejection,
    calibrate,
    decide,
    from_pretrained,
    generate,
    metrics_for,
)


def use_fsdp2(run):
    """accelerate turns FSDP on only where it finds an accelerator, though it runs on CPUs."""
    state, run.is_fsdp_enabled = run.accelerator.state, True
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
    )


def trainer_steps_evaluates_and_saves(folder, sharded):
    model, alone = learnt("gemma2"), learnt("gemma2")
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"per_device_eval_batch_size": 1, "ddp_backend": "gloo"}
    run = trainer(model, folder, examples("gemma2"), metrics_for(model), trimmed, **options)
    if sharded:
        use_fsdp2(run)
    run.train()
    assert isinstance(run.model_wrapped, FSDPModule if sharded else DistributedDataParallel)
    run.save_model(folder)
    dist.barrier()
    after = dict((saved := from_pretrained(folder)).named_parameters())
    steps = {name: (p - after[name]).detach() / 0.1 for name, p in alone.named_parameters()}
    assert_close(steps, gradients(alone, batch("gemma2", 8)))
    decision, target = saved(**batch("gemma2", 7)).logits
    want = float(zero_one_c_risk(decision, target, 0.3))
    assert run.evaluate(examples("gemma2", 7))["eval_risk"] == pytest.approx(want)


LAYOUTS = {
    "the root alone": ("gpt2", lambda m: []),
    "the output layer by itself": ("llama", lambda m: [m.model.layers[0], m.lm_head]),
    "the output layer with the last norm": ("llama", lambda m: [[m.model.norm, m.lm_head]]),
    "tied": ("gemma2", lambda m: [[m.model.norm, m.model.embed_tokens, m.lm_head]]),
}


def fsdp2(mesh, name, parts):
    model, alone = learnt(name), learnt(name)
    for part in [*parts(model), model]:
        fully_shard(part, mesh=mesh)
    inputs = batch(name, 8)
    own = {key: value[dist.get_rank() :: 2] for key, value in inputs.items()}
    items = (inputs["labels"][:, 1:] != -100).sum() / 2  # FSDP averages over the ranks
    for _ in range(2):
        found = gradients(model, own | {"num_items_in_batch": items})
        assert_close({k: v.full_tensor() for k, v in found.items()}, gradients(alone, inputs))
    batches = list(tiny.easy_batches(alone, name))
    for each in (model, alone):
        calibrate(each, batches, coverage=0.7)
    torch.testing.assert_close(tuple(decide(model, **own)), tuple(decide(alone, **own)))
    prompt = {"input_ids": own["input_ids"][:1, :3], "max_new_tokens": 4}
    torch.testing.assert_close(generate(model, **prompt), generate(alone, **prompt))


def adapted_output_layer(wrap):
    (plain, model), inputs = with_adapted_output("llama"), batch("llama", 8)
    own = {key: value[dist.get_rank() :: 2] for key, value in inputs.items()}
    own["num_items_in_batch"] = (inputs["labels"][:, 1:] != -100).sum() / 2
    wrapped = wrap(model)
    for _ in range(2):
        found = {k.removeprefix("module."): whole(v) for k, v in gradients(wrapped, own).items()}
        assert_close(found, gradients(plain, inputs))


def with_sharded_adapter(model, mesh):
    fully_shard([model.lm_head.lora_A["default"]], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def sharding_that_cannot_be_served_is_refused(mesh):
    with pytest.raises(ValueError, match="sharded already"):
        add_rejection(fully_shard(tiny.stock("llama"), mesh=mesh), 0.3)
    model = learnt("roberta")
    fully_shard(model.classifier, mesh=mesh)
    with pytest.raises(ValueError, match="sharded or wrapped on its own"):
        fully_shard(model, mesh=mesh)(**batch("roberta"))


if __name__ == "__main__":
    trainer_steps_evaluates_and_saves(f"{sys.argv[1]}/ddp", sharded=False)
    mesh = init_device_mesh("cpu", (2,))
    for layout, arguments in LAYOUTS.items():
        print("FSDP2 with", layout, flush=True)
        fsdp2(mesh, *arguments)
    adapted_output_layer(DistributedDataParallel)
    adapted_output_layer(lambda model: fully_shard(model, mesh=mesh, reshard_after_forward=True))
    adapted_output_layer(lambda model: with_sharded_adapter(model, mesh))
    sharding_that_cannot_be_served_is_refused(mesh)
    trainer_steps_evaluates_and_saves(f"{sys.argv[1]}/fsdp", sharded=True)
    dist.barrier()
    dist.destroy_process_group()
