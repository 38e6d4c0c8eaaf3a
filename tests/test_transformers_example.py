"""The completer runs from end to end on a tiny model."""

import random
import re
import runpy
import sys
from pathlib import Path

import tiny_models as tiny
import tokenizers
import transformers as hf

from reject_ops.transformers import from_pretrained, generate


def test_the_completer_keeps_its_error_target(tmp_path, monkeypatch, capsys):
    words = {f"w{number}": number for number in range(tiny.WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    model = tiny.stock("gpt2", initializer_range=0.02)
    model.transformer.wte.weight.data.mul_(50)  # so that it is sure each word comes again
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    draw = random.Random(0)
    for number in range(20):  # w3 mostly does come again, and the others do not
        text = [
            ["w3"] * 60 if draw.random() < 0.1 else [f"w{draw.randint(4, 60)}"] for _ in range(400)
        ]
        (tmp_path / f"{number}.txt").write_text(" ".join(word for run in text for word in run))

    monkeypatch.chdir(tmp_path)
    options = ["--model", "base", "--fallback", "base", "--steps", "2", "--windows", "96"]
    monkeypatch.setattr(sys, "argv", ["completer.py", ".", *options])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "completer.py"))["main"]()
    output = capsys.readouterr().out
    figures = {name: float(value) for name, value in re.findall(r"  ([a-z]+) +([\d.]+)%", output)}
    assert figures["precision"] >= 90 > figures["accuracy"] and figures["coverage"] > 50
    assert "the refused tokens" in output and "  together  " in output
    prompts = tokenizer(["w3 w3", "w3 w9"], return_tensors="pt")["input_ids"]
    completion = generate(from_pretrained("completer"), prompts, max_new_tokens=2)
    assert completion.lengths[0] == 2
