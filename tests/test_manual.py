"""The manual's code runs, and its outputs, options, messages and links are the real ones."""

import ast
import inspect
import re
import shlex
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest

import lightning_lrsched
from lightning_lrsched.cli import LRSchedCLI
from tests.helpers import ROOT, console, no_warning, our_warnings, python
from tests.manual import DOCS, PAGES, blocks, rates_before_and_after, readers_names

# These pages need other libraries or two processes, or have outputs to compare.
TESTED_APART = {"other-libraries.md", "several-devices.md", "moving-over.md", "tutorial.md"}
SHORTER = {"2B tok": "200k tok", "50M tok": "5k tok", "100M tok": "10k tok", '"hours": 8': '"seconds": 2'}


def page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.name not in TESTED_APART], ids=page_id
)
def test_the_code_of_a_page_runs_without_a_warning(page):
    if "EMA" in "".join(blocks(page)) and not hasattr(pl.callbacks, "EMAWeightAveraging"):
        pytest.skip("this Lightning has no `EMAWeightAveraging`")
    names = {}
    for block in blocks(page):
        for long, short in SHORTER.items():
            block = block.replace(long, short)
        pl.seed_everything(0)
        names |= readers_names()
        with no_warning():
            exec(compile(block, page.name, "exec"), names)


@pytest.mark.slow
@pytest.mark.smoke
def test_the_code_for_several_devices_runs():
    model = f"import sys; sys.path.append({str(ROOT / 'examples')!r})\nimport digits\nmodel = digits.Classifier()\n"
    Path("train.py").write_text(
        model + blocks(DOCS / "guides/several-devices.md")[0] + "print(callbacks[0].result.applied)"
    )
    assert python("train.py").count("True") == 2


def without_numbers(line):
    line = re.sub(r"saved to \S+", "saved to", line)
    return re.sub(r"(#(, | at ))+#", "#", re.sub(r"\d[\d.e-]*", "#", line))


def test_the_tutorial_prints_what_it_shows(capsys):
    page, names, losses = DOCS / "tutorial.md", {"__name__": "manual"}, []
    for code, shown in zip(blocks(page), blocks(page, "text"), strict=True):
        with console() as lines, our_warnings() as warned:
            exec(compile(code, page.name, "exec"), names)
        printed = [line for line in lines if line.startswith("lr_")] + warned
        printed += re.findall("Validation loss: .*", capsys.readouterr().out)
        assert set(map(without_numbers, printed)) == set(map(without_numbers, shown.splitlines()))
        losses.append(float(printed[-1].split()[-1]))
    guessed, found, scheduled, too_high, guarded, with_nan = losses
    assert max(found, scheduled, guarded, with_nan) < guessed / 2 and too_high > 2


def test_moving_over_from_transformers_keeps_each_rate(used):
    before, after = rates_before_and_after("get_scheduler", used)
    assert after == pytest.approx(before) and len(after) == 450


def test_moving_over_from_the_tuner_keeps_the_shape(used):
    before, after = (rates[-450:] for rates in rates_before_and_after("Tuner", used))
    assert [lr / max(after) for lr in after] == pytest.approx([lr / max(before) for lr in before], abs=0.015)


def cli_snippets():
    page = DOCS / "guides/cli.md"
    return [*blocks(page, "yaml"), *(block.replace("\\\n", " ") for block in blocks(page, "bash"))]


@pytest.mark.parametrize("snippet", cli_snippets(), ids=range(len(cli_snippets())))
def test_a_config_or_a_command_builds_a_schedule(snippet, monkeypatch):
    if snippet.startswith("python"):
        arguments = shlex.split(snippet)[3:]
    else:
        Path("snippet.yaml").write_text(snippet)
        arguments = ["--config=snippet.yaml"]
    monkeypatch.setattr(sys, "argv", ["train.py"])
    callbacks = LRSchedCLI(type(readers_names()["model"]), run=False, args=arguments).trainer.callbacks
    assert any(isinstance(callback, lightning_lrsched.LRScheduleCallback) for callback in callbacks)


@pytest.mark.parametrize(
    "name",
    ["LRScheduleCallback", "Plateau", "ValueScheduleCallback", "LRRangeTestCallback", "find_lr", "LRGuardCallback"],
)
def test_the_reference_lists_each_option_once_with_its_default(name):
    reference = "".join(page.read_text(encoding="utf-8") for page in (DOCS / "reference").glob("*.md"))
    table = re.search(rf"^## {name}\n\n.*\n.*\n((?:\|.*\n)+)", reference, re.MULTILINE)[1]
    listed = []
    for row in table.replace("`", "").splitlines():
        options, defaults = (cell.strip().split(", ") for cell in row.split("|")[1:3])
        values = [inspect.Parameter.empty if each == "required" else ast.literal_eval(each) for each in defaults]
        listed += zip(options, values, strict=True)
    real = inspect.signature(getattr(lightning_lrsched, name)).parameters.values()
    assert sorted(listed) == sorted((each.name, each.default) for each in real if each.kind is not each.VAR_KEYWORD)


def template(node):
    """The text of a string literal, with "…" for each value that is filled in."""
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def nodes_of_the_package():
    files = (ROOT / "lightning_lrsched").rglob("*.py")
    return [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]


def troubleshooting_entries():
    return re.findall(r"\*\*(.+?)\*\*", (DOCS / "troubleshooting.md").read_text(encoding="utf-8"))


def test_troubleshooting_quotes_only_real_messages():
    nodes = nodes_of_the_package()
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = "\n".join(template(node) for node in nodes if node not in docstrings)
    parts = [part.strip(" `") for entry in troubleshooting_entries() for part in re.split("…|: ", entry)]
    assert [part for part in parts if part not in texts] == []


def test_troubleshooting_lists_each_message_that_is_written_where_it_is_raised():
    patterns = [".*".join(map(re.escape, entry.rstrip("`").split("…"))) for entry in troubleshooting_entries()]
    calls = [node for node in nodes_of_the_package() if isinstance(node, ast.Call)]
    calls = [call for call in calls if re.search(r"(Error|warn|warn_each_time)$", ast.unparse(call.func)) and call.args]
    messages = {text for call in calls if re.match(r"[A-Z`].* ", text := template(call.args[-1]))}
    assert len(messages) > 100
    assert [text for text in messages if not any(re.match(pattern, text) for pattern in patterns)] == []


COMMANDS = [line for page in PAGES for block in blocks(page, "bash") for line in block.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("command", [line for line in COMMANDS if line.startswith("python -m tests.benchmarks")])
def test_a_benchmarks_command_starts(command):
    """They take hours."""
    assert "usage:" in python(*shlex.split(command)[1:], "--help")


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
