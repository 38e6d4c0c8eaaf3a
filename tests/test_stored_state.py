"""Each format of each module's state_dict must load, and mean the same, in every release."""

import copy
import math
import pickle

import accelerate
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch import nn, tensor

from reject_ops import CorrectnessRejector, RejectHead, RejectLoss, Rejector, predict

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_reject_head():
    head = RejectHead(4, 2, 0.5)
    head.load_state_dict(
        {
            "_extra_state": tensor([2.0, -0.25], dtype=torch.float64),
            "linear.weight": torch.eye(2, 4),
            "linear.bias": tensor([0.0, 1.0]),
            "reject.weight": torch.ones(1, 4),
            "reject.bias": tensor([-2.0]),
        }
    )
    label, _, margin = head(tensor([3.0, 0, 0, 0]))
    assert label == 0
    assert margin == pytest.approx(
        math.log(1 + math.exp(-1)) + math.log(0.5) + 0.5 - 0.25, abs=1e-6
    )


def test_reject_loss():
    loss = RejectLoss(tensor(0.0), weight=torch.ones(2), reduction="sum")
    loss.load_state_dict({"cost": tensor(0.5), "class_weight": tensor([1.0, 2.0])})
    assert loss(torch.zeros(1, 3), tensor([1])) == pytest.approx(3 * math.log(3))


def test_correctness_rejector():
    rejector = CorrectnessRejector(1)
    rejector.load_state_dict({"weight": tensor([2.0, -1.0, 3.0]), "bias": tensor(-3.0)})
    margin = rejector(tensor([1.0]), tensor(0.5), tensor(0), 0.5).margin
    assert margin == pytest.approx(math.log(0.5) - math.log(1 / 3))


def test_modules_built_for_half_precision_load_without_rounding():
    """As `from_pretrained(dtype=torch.bfloat16)` builds them."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        loss, rejector = RejectLoss(tensor(0.5)), CorrectnessRejector(1)
    finally:
        torch.set_default_dtype(torch.float32)
    loss.load_state_dict({"cost": tensor(0.999)})
    rejector.load_state_dict({"weight": torch.full((3,), 0.999), "bias": tensor(0.999)})
    assert loss.cost == rejector.bias == rejector.weight[2] == tensor(0.999)


def test_format_2():
    def digits(*values):  # of whole numbers below 256
        return [[value, 0, 0, 0] for value in values]

    header = digits(2, 1, 0, 1, 1, 1, 2, 0)  # a binary model's logits, at a temperature of 2
    weights = [*digits(3, *[0] * 9), [128, 128, 0, -8]]
    rejector = Rejector()
    rejector.load_state_dict({"_extra_state": tensor(header + weights + digits(0, 0, -1, 9))})
    label, _, margin = rejector(tensor(4.0), features=tensor(2.0))
    assert label == 1 and margin == pytest.approx(9 - (3 * 2 + 2 * 128.5 / 256 - 1))


class Config(transformers.PretrainedConfig):
    model_type = "rejecting"


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config=None):
        super().__init__(config or Config())
        self.body, self.head = nn.Linear(6, 6), RejectHead(6, 4, tensor(0.499))
        self.rejector = Rejector(num_classes=6, num_features=1)
        self.post_init()

    def _init_weights(self, module):
        pass


def exact_model():
    """Its parameters lose nothing in half precision, so only a rounded fit changes a decision."""
    model = Model()
    model.head.linear.weight.data = torch.randint(-8, 8, (4, 6)) / 4
    model.head.linear.bias.data.zero_()
    return model


def by_state_dict(folder, model):
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model


def by_assignment(folder, _):
    with torch.device("meta"):
        model = Model()
    model.load_state_dict(load_file(folder / "model.safetensors"), assign=True)
    return model


def by_half_precision(folder, model):
    state = load_file(folder / "model.safetensors")
    model.load_state_dict({name: value.half().bfloat16() for name, value in state.items()})
    return model.half()


def by_transformers(folder, _):
    return Model.from_pretrained(folder, dtype=torch.bfloat16)


def by_accelerate(folder, _):
    with accelerate.init_empty_weights():
        model = Model()
    return accelerate.load_checkpoint_and_dispatch(
        model, str(folder / "model.safetensors"), device_map={"": "cpu"}, dtype=torch.bfloat16
    )


def by_distributed_checkpoint(folder, model, **placeholders):
    dcp.save(load_file(folder / "model.safetensors"), checkpoint_id=folder / "checkpoint")
    state = model.state_dict() | placeholders
    dcp.load(state, checkpoint_id=folder / "checkpoint")
    model.load_state_dict(state)
    return model


def by_distributed_checkpoint_of_format_1(folder, model):
    old = {"head._extra_state": torch.empty(2, dtype=torch.float64)}
    return by_distributed_checkpoint(folder, model, **old)


def by_peft(folder, model):
    config = peft.LoraConfig(target_modules=["body"], modules_to_save=["head", "rejector"])
    peft.get_peft_model(by_state_dict(folder, Model()), config).save_pretrained(folder / "adapter")
    model.rejector = Rejector()
    return peft.PeftModel.from_pretrained(model, folder / "adapter").merge_and_unload()


@pytest.mark.parametrize(
    "load",
    [
        by_state_dict,
        by_assignment,
        by_half_precision,
        by_transformers,
        by_accelerate,
        by_distributed_checkpoint,
        by_peft,
    ],
)
def test_a_fit_survives_every_loader(tmp_path, load):
    model, x = exact_model(), torch.randn(4000, 6)
    y = (model.head.linear(x) * 1.7 + x[:, :1] * torch.arange(4)).softmax(1).multinomial(1)[:, 0]
    model.head.calibrate(x, y, coverage=0.4)
    model.rejector = Rejector(coverage=0.3).fit(x, y, features=y + x[:, 0])
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, Model()).float()
    torch.testing.assert_close(loaded.head(x), model.head(x), rtol=0, atol=0)
    got, want = (m.rejector(x, features=x[:, 0]) for m in (loaded, model))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    if load is by_transformers:
        assert loaded.head.cost == model.head.cost


def save_changed(model, folder, changes):
    model.save_pretrained(folder)
    state = {k: v for k, v in (model.state_dict() | changes).items() if v is not None}
    save_file(state, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "load", [by_state_dict, by_assignment, by_transformers, by_distributed_checkpoint_of_format_1]
)
def test_format_1_gives_the_same_decisions_under_each_loader(tmp_path, load):
    model, x = exact_model(), torch.randn(500, 6)
    save_changed(model, tmp_path, {"head._extra_state": tensor([1.7, -0.123], dtype=torch.float64)})
    reject = torch.full((500,), 1 - 0.499).log()
    want = predict(model.head.linear(x) / 1.7, reject_logit=reject, anchored=True).shifted(-0.123)
    head = load(tmp_path, Model()).float().head
    torch.testing.assert_close(head(x), want)
    twin = Model().head
    twin.load_state_dict(head.state_dict())
    torch.testing.assert_close(twin(x), want)


def test_a_head_pickled_whole_in_format_1_loads():
    head, x = RejectHead(6, 4, 0.7), torch.randn(50, 6)
    old = copy.deepcopy(head)
    del old._extra_state, old._layout
    old._load_state_dict_pre_hooks.clear()
    vars(old).update(temperature=2.0, offset=0.25)
    head.temperature, head.offset = 2.0, 0.25
    torch.testing.assert_close(pickle.loads(pickle.dumps(old))(x), head(x))


def test_a_fit_that_was_never_loaded_is_blank(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda x, **kw: torch.full_like(x, 7, **kw))
    save_changed(model := Model(), tmp_path, {"head._extra_state": None})
    with torch.device("meta"):
        empty = Model()
    for other in (Model.from_pretrained(tmp_path), empty.to_empty(device="cpu")):
        assert torch.equal(other.head._extra_state, model.head._extra_state)


def test_a_new_rejector_loads_any_fit():
    z, y, rejector = torch.randn(900, 7) * 3, torch.randint(2, (900,)), Rejector()
    for fitted, scores, features in [
        (Rejector(0.9), z, None),
        (Rejector(coverage=0.5, probabilities=True), z[:, 0].sigmoid(), z),
        (Rejector(accepted_error=0.7, per_class=True), z[:, :2], z[:, 0]),
    ]:
        rejector.load_state_dict(fitted.fit(scores, y, features=features).state_dict())
        for other in (rejector, pickle.loads(pickle.dumps(rejector))):
            got, want = other(scores, features=features), fitted(scores, features=features)
            torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_fit_of_another_size_or_format_is_refused():
    head = RejectHead(6, 4, 0.2)
    with pytest.raises(ValueError, match="the stored fit is for"):  # of the same length
        head.set_extra_state(RejectHead(4, 5, 0.2).state_dict()["_extra_state"])
    with pytest.raises(ValueError, match="upgrade reject_ops"):
        head.load_state_dict(head.state_dict() | {"_extra_state": torch.ones(32, 4)})
