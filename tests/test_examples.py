"""The examples in a small form, and the code in the docs."""

import inspect
import re
import runpy
import shlex
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import transformers
import yaml

import lightning_lrsched
from tests.helpers import ROOT, python

EXAMPLES = ROOT / "examples"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs/recipes.md"  # its code is run by tests/integrations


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


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != RECIPES and blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_in_the_docs_runs(page, example, monkeypatch):
    """A page's blocks share a namespace, with a `model` for the digits. Each fit is cut to a few batches."""
    from digits import Classifier

    fit, fits = pl.Trainer.fit, []

    def short_fit(trainer, *arguments, **options):
        if trainer.max_epochs != -1:
            trainer.fit_loop.max_epochs, trainer.limit_train_batches = 1, 20
        fits.append(fit(trainer, *arguments, **options))

    monkeypatch.setattr(pl.Trainer, "fit", short_fit)
    pl.seed_everything(0)
    namespace, code = {"model": Classifier(), "__name__": "docs"}, blocks(page, "python")
    for block in code:
        exec(compile(block, page.name, "exec"), namespace)
    assert len(fits) >= sum(block.count(".fit(") for block in code)


def cli_snippets():
    page = ROOT / "docs" / "cli.md"
    commands = [line for block in blocks(page, "bash") for line in block.replace("\\\n", " ").splitlines()]
    return [*blocks(page, "yaml"), *(command for command in commands if "help" not in command)]


@pytest.mark.parametrize("snippet", cli_snippets(), ids=range(len(cli_snippets())))
def test_the_configs_and_commands_in_the_docs_build_their_callbacks(snippet, example, monkeypatch):
    from digits import Classifier

    from lightning_lrsched.cli import LRSchedCLI

    if snippet.startswith("python"):
        arguments = [argument.replace("examples/", f"{EXAMPLES}/") for argument in shlex.split(snippet)[3:]]
    else:
        Path("snippet.yaml").write_text(yaml.safe_dump(yaml.safe_load(snippet)))
        arguments = ["--config=snippet.yaml"]
    monkeypatch.setattr(sys, "argv", ["train.py"])
    callbacks = LRSchedCLI(Classifier, run=False, args=arguments).trainer.callbacks
    assert any(type(callback).__module__.startswith("lightning_lrsched") for callback in callbacks)


@pytest.mark.parametrize(
    "text", "".join(blocks(ROOT / "docs/api.md", "text")).split(")\n")[:-1], ids=lambda text: text.strip()[:14]
)
def test_a_signature_in_the_api_is_the_real_one(text):
    name, _, listed = " ".join(text.split()).partition("(")
    written = inspect.signature(eval(f"lambda {listed.removesuffix(', ...')}: 0")).parameters.values()
    real = list(inspect.signature(getattr(lightning_lrsched, name)).parameters.values())
    real = real[: len(written)] if listed.endswith("...") else real
    assert [(each.name, each.kind, each.default) for each in written] == [
        (each.name, each.kind, each.default) for each in real
    ]


BENCHMARKS = [line for page in PAGES for block in blocks(page, "bash") for line in block.splitlines() if " -m " in line]


@pytest.mark.slow
@pytest.mark.parametrize("command", [line for line in BENCHMARKS if line.startswith("python -m tests.benchmarks")])
def test_a_benchmarks_command_starts(command):
    """They take hours."""
    assert "usage:" in python(*shlex.split(command)[1:], "--help")


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
