"""Transformers models from tiny configurations, with no dropout, and batches for them."""

import copy

import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

from reject_ops.transformers import add_rejection, calibrate, head_of

WORDS, CLASSES, WIDTH = 61, 5, 16
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
TEXT = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SIZES | TEXT | {"num_key_value_heads": 2}
ENCODER = SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BERT = ENCODER | TEXT | {"num_labels": CLASSES}
GPT2 = TEXT | {"n_embd": WIDTH, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
T5 = TEXT | {"d_model": WIDTH, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
BART = TEXT | {"d_model": WIDTH, "dropout": 0.0, "init_std": 0.5}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}

MODELS = {
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "llama": ("LlamaForCausalLM", DECODER),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"head_dim": 8, "final_logit_softcapping": 3.0}),
    "granite": ("GraniteForCausalLM", DECODER | {"logits_scaling": 8.0}),
    "mixtral": ("MixtralForCausalLM", DECODER | {"output_router_logits": True}),
    "cohere": ("CohereForCausalLM", DECODER),
    "mamba": ("MambaForCausalLM", SIZES | TEXT | {"state_size": 4}),
    "t5": ("T5ForConditionalGeneration", T5 | {"dropout_rate": 0.0, "decoder_start_token_id": 0}),
    "bart": ("BartForConditionalGeneration", BART),
    "bert-masked": ("BertForMaskedLM", BERT),
    "bert-tokens": ("BertForTokenClassification", BERT),
    "bert": ("BertForSequenceClassification", BERT),
    "roberta": ("RobertaForSequenceClassification", BERT),
    "deberta": ("DebertaV2ForSequenceClassification", BERT | {"pooler_hidden_size": WIDTH}),
    "llama-classifier": ("LlamaForSequenceClassification", DECODER | {"num_labels": CLASSES}),
    "vit": (
        "ViTForImageClassification",
        ENCODER | {"image_size": 8, "patch_size": 4, "num_labels": CLASSES},
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [WIDTH], "depths": [1], "num_labels": CLASSES},
    ),
}


def stock(name, **changes):
    class_name, options = MODELS[name]
    model_class = getattr(hf, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**options | changes))
    if name == "bart":
        model.final_logits_bias.normal_()
    return model


def pair(name, cost=0.3, **options):
    """The stock model, and a copy with rejection."""
    plain = stock(name)
    return plain, add_rejection(copy.deepcopy(plain), cost, **options)


def with_learnt_term(model):
    with torch.no_grad():
        head_of(model).reject.weight.normal_(generator=torch.Generator().manual_seed(1))
    return model


def batch(name, rows=4, length=7, seed=0):
    """Padded on the right to different lengths."""
    kind, random = MODELS[name][0], torch.Generator().manual_seed(seed)
    classes = torch.randint(CLASSES, (rows, length), generator=random)
    if "Image" in kind:
        return {
            "pixel_values": torch.randn(rows, 3, 8, 8, generator=random),
            "labels": classes[:, 0],
        }
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 4
    ids = torch.randint(3, WORDS, (rows, length), generator=random) * mask
    labels = (classes if "Token" in kind else ids).masked_fill(~mask, -100)
    labels = classes[:, 0] if "Sequence" in kind else labels
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def unlabelled(model, inputs):
    inputs = dict(inputs)
    labels = inputs.pop("labels")
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
    return inputs


def examples(name, rows=8, **options):
    """A dataset for `Trainer`."""
    inputs = batch(name, rows, **options)
    return [{key: value[row] for key, value in inputs.items()} for row in range(rows)]


def trainer(model, folder, data=None, metrics=None, collator=None, **options):
    defaults = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 3, "max_steps": 1}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    defaults |= {"max_grad_norm": 0, "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    arguments = hf.TrainingArguments(folder, **defaults | options)
    return hf.Trainer(model, arguments, collator, data, compute_metrics=metrics)


def assert_close(got, want, tolerance=2e-5):
    """Two dicts of tensors, in the keys of the second and on the scale of its largest entry."""
    scale = max(float(value.abs().max()) for value in want.values())
    assert want and scale > 0
    for name, value in want.items():
        torch.testing.assert_close(got[name], value, rtol=0, atol=tolerance * scale, msg=name)


def gradients(model, inputs):
    model.zero_grad()
    model(**inputs).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_decisions(got, want):
    torch.testing.assert_close(tuple(got), tuple(want), rtol=0, atol=0)


class Shapes(TorchDispatchMode):
    """The name and the shape of each operator's result."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.made.append((function.__name__, result.shape))
        return result

    def products(self, width):
        return sum("mm" in name and shape[-1] == width for name, shape in self.made)


def easy_batches(model, name, count=3, rows=40):
    """With labels drawn from the sharpened model, so that its surest rows are right."""
    for seed in range(count):
        inputs = batch(name, rows, seed=seed)
        with torch.no_grad():
            drawn = torch.distributions.Categorical(
                logits=3 * model(**unlabelled(model, inputs)).logits
            ).sample()
        if "LM" in MODELS[name][0] and "Masked" not in MODELS[name][0]:
            drawn = drawn.roll(1, -1)
        yield inputs | {"labels": drawn.masked_fill(inputs["labels"] == -100, -100)}


def calibrated(model, name):
    calibrate(with_learnt_term(model), list(easy_batches(model, name)), coverage=0.5)
    return model
