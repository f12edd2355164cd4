"""The examples, in a small form."""

import re
import runpy
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import transformers

from tests.helpers import ROOT, python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figure(label, output):
    return float(re.search(rf"{label} ([\d.e-]*\d)", output)[1])


def test_quickstart(example):
    output = example("quickstart.py")
    assert figure("Validation accuracy:", output) >= 95 and figure("Suggested rate:", output) > 1e-3


def test_train_cli(example):
    example("train_cli.py", "fit", "--config", EXAMPLES / "train_cli.yaml", "--trainer.max_epochs=1")
    assert Path("lightning_logs/version_0/lr_range_test/curve.png").exists()


def test_plain_module(example):
    assert 1e-3 < figure("Suggested rate:", example("plain_module.py")) < 1


def test_guard(example):
    output = example("guard.py")
    assert figure("without the guard:", output) < 80 and figure("with the guard:", output) >= 95


@pytest.mark.slow
@pytest.mark.smoke
def test_early_stopping(example):
    output = example("early_stopping.py", "--seeds=2")
    assert figure("with a cooldown:", output) < figure("with a plain stop:", output)


def test_gan(example):
    assert "Final rates: [[0.0], [0.0]]" in example("gan.py", "--epochs=1")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="it came with torch 2.9")
@pytest.mark.smoke
def test_language_model(example):
    output = example("language_model.py", "--tokens=60000")
    losses = [figure(f"{name}: validation loss", output) for name in ("first_half", "trunk", "long_cooldown")]
    assert losses == sorted(losses, reverse=True) and output.count("final rates [0.0, 0.0]") == 2


@pytest.mark.slow
@pytest.mark.smoke
def test_vae(example):
    without, annealed = map(float, re.findall(r"of which KL ([\d.]+)", example("vae.py", "--epochs=4")))
    assert annealed > without


@pytest.mark.slow
@pytest.mark.smoke
def test_finetune_on_a_tiny_local_bert(example):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "string", "class", "command", "statement", "if"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}
    pl.seed_everything(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained("bert")
    Path("bert/vocab.txt").write_text("\n".join(words))
    assert figure("rate for the head:", example("finetune.py", "--model=bert", "--steps=200")) > 1e-5


@pytest.mark.slow
def test_two_processes():
    suggestions = re.findall(r"Rank \d trained at ([\d.]+)", python(EXAMPLES / "two_processes.py", "--epochs=1"))
    assert len(suggestions) == 2 and len(set(suggestions)) == 1
