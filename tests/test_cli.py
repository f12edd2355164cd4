import inspect
import json
import math
import shlex
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from lightning_lrsched.cli import LRSchedCLI
from tests import cli_app
from tests.helpers import FIXTURES, console, cosine, python
from tests.lr_schedule.test_clocks import ByHand
from tests.package import NAME, Trainer

SCHEDULE = "--trainer.callbacks+=lightning_lrsched.LRScheduleCallback"
RANGE_TEST = "--trainer.callbacks+=lightning_lrsched.LRRangeTestCallback"
HALF_WARMUP = [0, 0.2, 0.4, 0.6, 0.8, 1, 0.8, 0.6, 0.4, 0.2]


@pytest.fixture(autouse=True)
def no_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["app"])


def used():
    return json.loads(Path("used.json").read_text())


def in_a_subprocess(*arguments, check=True):
    return python("-m", "tests.cli_app", "fit", *arguments, check=check)


def run(*arguments, short=False):
    cli_app.main(["fit", *arguments], short)
    return used()


def config(settings, line_end="\n"):
    lines = ["trainer:", "  callbacks:", "  - class_path: lightning_lrsched.LRScheduleCallback", "    init_args:"]
    Path("run.yaml").write_bytes(line_end.join(lines + [f"      {line}" for line in settings.splitlines()]).encode())
    return "--config=run.yaml"


@pytest.mark.slow
def test_flags_and_then_the_saved_config_in_real_processes():
    output = in_a_subprocess(SCHEDULE, "--trainer.callbacks.schedule=linear", "--trainer.callbacks.warmup=50%")
    assert used() == pytest.approx(HALF_WARMUP)
    assert "lr_schedule: Linear(), base lr 1, total 10 steps, warmup 5 steps" in output
    Path("used.json").unlink()
    in_a_subprocess("--config=lightning_logs/version_0/config.yaml")
    assert used() == pytest.approx(HALF_WARMUP)


@pytest.mark.slow
def test_untidy_yaml_and_a_typo_in_real_processes():
    in_a_subprocess(config("schedule: Cosine\nlr: 1e-3\nwarmup: 5 %\nfrequency: '1'", "\r\n"))
    assert used() == pytest.approx([0, *(1e-3 * cosine(t, 9) for t in range(9))])
    assert "Did you mean 'cosine'" in in_a_subprocess(config("schedule: cosien"), check=False)


@pytest.mark.parametrize(
    "settings",
    [
        "schedule: linear\nwarmup: 5",
        "schedule: Linear\nwarmup: '5'\nlr: '1e0'\nend: '0'",
        "schedule: LINEAR\nwarmup: 50 %\ninterval: Step",
        "schedule: linear\nwarmup: 0.5\ntotal: 1e1",
        "schedule: {class_path: Linear, init_args: {start: 1e0}}\nwarmup: 1 Epoch",
    ],
)
def test_yaml_as_people_write_it(settings):
    assert run(config(settings)) == pytest.approx(HALF_WARMUP)


@pytest.mark.parametrize(
    ("settings", "nearest"),
    [("interval: stpe", "'step'"), ("warmup: 2 epohcs", "'epochs'"), ("schedule: onecyle", "'one_cycle'")],
)
def test_a_typo_gets_the_nearest_choice(settings, nearest):
    with pytest.raises(ValueError, match=f"Did you mean {nearest}"):
        run(config(settings))


CHAIN = """schedule:
  class_path: lightning_lrsched.schedules.Chain
  init_args:
    phases:
    - constant
    - class_path: Repeat
      init_args: {schedule: {class_path: lightning_lrsched.schedules.Linear, init_args: {end: 0.5}}, times: 2}
    lengths: [60%]"""


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (CHAIN, [1] * 6 + [1, 0.75] * 2),
        ("schedule: Exponential\nend: 1e-1", [0.1 ** (t / 10) for t in range(10)]),
        ("schedule: constant\nwarmup: 0\nmomentum: [0.95, 0.85]\nweight_decay: cosine", [1] * 10),
        ("schedule: constant\nmomentum: {class_path: Linear, init_args: {start: 0.9}}", [1] * 10),
        ("schedule: {class_path: Function, init_args: {function: math.cos}}", [math.cos(t / 10) for t in range(10)]),
        ("schedule: math.cos\nmomentum: math.sin", [math.cos(t / 10) for t in range(10)]),
        ("schedule: linear\nfrequency: 5e0\ninterval: Steps\noptimizer_idx: 0.0", [1] * 5 + [0.5] * 5),
        ("schedule: linear\ntotal: 5.12k Tokens\nwarmup: 320 samples\noptimizer_idx: all", HALF_WARMUP),
        (
            "schedule: linear\ntotal: 20 tokens\ncount_tokens: builtins.len\noptimizer_idx: [0]",
            [1 - t / 10 for t in range(10)],
        ),
        ("schedule: linear\ntotal: 256 samples\nstop_at_total: yes\ngroups: [0]", [1, 0.75, 0.5, 0.25]),
        ("schedule: constant\ncool_down_for: 40%\ngroups: 0", [1, 0.75, 0.5, 0.25]),
        ("schedule: constant\nplateau: {monitor: val_loss, patience: 1e1}", [1] * 10),
        ("lr_scheduler: torch.optim.lr_scheduler.CosineAnnealingLR", [cosine(t, 10) for t in range(10)]),
        ("lr_scheduler: StepLR\nlr_scheduler_kwargs: {step_size: 5, gamma: 5e-1}", [1] * 5 + [0.5] * 5),
        ("lr_scheduler: {class_path: CosineAnnealingLR}", [cosine(t, 10) for t in range(10)]),
        (
            "lr_scheduler: {class_path: torch.optim.lr_scheduler.CosineAnnealingLR, init_args: {eta_min: 5e-1}}",
            [0.5 + cosine(t, 10) / 2 for t in range(10)],
        ),
        ("lr_scheduler: {class_path: StepLR, init_args: {step_size: 5}}", [1] * 5 + [0.1] * 5),
        ("lr_scheduler: [CosineAnnealingLR]", [cosine(t, 10) for t in range(10)]),
        pytest.param(
            "lr_scheduler: {class_path: transformers.get_linear_schedule_with_warmup}\nwarmup: 5",
            HALF_WARMUP,
            marks=pytest.mark.skipif(version("jsonargparse") == "4.39.0", reason="it takes no function as a class"),
        ),
        ("lr_scheduler: [{class_path: CosineAnnealingLR}]\ntotal: null", [cosine(t, 10) for t in range(10)]),
        (f"lr_scheduler: {{class_path: {NAME}.cli.ReduceLROnPlateau, init_args: {{monitor: val_loss}}}}", [1] * 10),
        (
            "schedule: linear\nwarmup: 5\nwarmup_start_lr: 5e-1\nend_lr: '0.5'\ncool_down_before_stop: 10%",
            [0.5 + share / 2 for share in HALF_WARMUP],
        ),
        ("lr_scheduler: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 5}}", [1] * 5 + [0.1] * 5),
    ],
)
def test_rich_settings_run_and_their_saved_config_runs_again(settings, expected):
    assert run(config(settings)) == pytest.approx(expected)
    assert run("--config=lightning_logs/version_0/config.yaml") == pytest.approx(expected)


def test_a_wrapped_schedulers_arguments_from_flags():
    flags = ["lr_scheduler=StepLR", "lr_scheduler_kwargs.step_size=5", "lr_scheduler_kwargs.gamma=0.5"]
    assert run(*(f"--lr_schedule.{flag}" for flag in flags), short=True) == [1] * 5 + [0.5] * 5


def test_a_wrapped_scheduler_is_named_changed_and_given_arguments_as_any_class_is():
    flag = "--trainer.callbacks.lr_scheduler"
    assert run(SCHEDULE, f"{flag}=torch.optim.lr_scheduler.StepLR", f"{flag}.step_size=5") == [1] * 5 + [0.1] * 5
    changes = [f"{flag}.class_path=torch.optim.lr_scheduler.ExponentialLR", f"{flag}.gamma=0.5"]
    assert run("--config=lightning_logs/version_0/config.yaml", *changes) == [0.5**t for t in range(10)]


def built(*flags):
    cli = LRSchedCLI(cli_app.App, run=False, seed_everything_default=0, args=list(flags))
    return {type(each).__name__: each for each in cli.trainer.callbacks if "lrsched" in type(each).__module__}


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (["--lr_guard=true"], ["LRGuardCallback"]),
        (["--lr_guard", "True", "--lr_range_test=yes"], ["LRRangeTestCallback", "LRGuardCallback"]),
        (["--lr_guard=false"], []),
        (["--lr_guard.factor=0.3", "--lr_guard=false", "--lr_schedule=null"], []),
        (["--lr_schedule=true"], ["LRScheduleCallback"]),
        (["--lr_schedule=LRScheduleCallback"], ["LRScheduleCallback"]),
        (
            ["--config={lr_guard: true, lr_range_test: false, lr_schedule: wsd}"],
            ["LRScheduleCallback", "LRGuardCallback"],
        ),
        (["--config={lr_guard: true}", "--lr_guard=false"], []),
    ],
)
def test_a_short_flag_takes_true_and_false(flags, names):
    assert list(built(*flags)) == names


@pytest.mark.parametrize(
    "flags",
    [
        ["--lr_schedule=linear", "--lr_schedule.warmup=50%"],
        ["--lr_schedule.warmup=50%", "--lr_schedule=Linear"],
        ["--config={lr_schedule: linear}", "--lr_schedule.warmup=5", "--lr_schedule=true"],
    ],
)
def test_a_short_flag_takes_a_curves_name(flags):
    assert run(*flags, short=True) == pytest.approx(HALF_WARMUP)
    assert run("--config=lightning_logs/version_0/config.yaml", short=True) == pytest.approx(HALF_WARMUP)


def test_a_misspelt_name_there_gets_the_nearest_one():
    with pytest.raises(ValueError, match="Did you mean 'cosine'"):
        built("--lr_schedule=cosien")


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: [SCHEDULE, "--trainer.callbacks.total=1:30:00"],
        lambda: [config('total: "1:30:00"')],
        lambda: [config("total: '00:01:30:00'")],
    ],
)
def test_a_time_with_colons_is_a_time_also_in_the_saved_config(arguments):
    with console() as lines:
        run(*arguments())
        run("--config=lightning_logs/version_0/config.yaml")
    assert sum("total 1.5 h" in line for line in lines) == 2


def quarter(lrs, losses):
    return 0.25


def test_the_range_tests_options_as_people_type_them():
    Path("run.yaml").write_text(
        "lr_range_test: {early_stop_threshold: off, min_points: 1e0, at_epochs: [0.0], apply: yes}"
    )
    flags = [
        "--lr_range_test.method=tests.test_cli.quarter",
        "--lr_range_test.trials=0e0",
        "--lr_schedule.frequency=1e1",
    ]
    assert run("--config=run.yaml", *flags, short=True) == [0.25] * 10
    assert len(json.loads(Path("lightning_logs/version_0/lr_range_test/result.json").read_text())["lrs"]) == 100
    assert run("--config=lightning_logs/version_0/config.yaml", short=True) == [0.25] * 10


def test_a_plateau_and_a_curves_options_from_flags():
    flags = ["schedule=Constant", "schedule.level=0.5", "plateau.monitor=val_loss", "plateau.patience=0"]
    rates = run(SCHEDULE, *(f"--trainer.callbacks.{flag}" for flag in flags), "--trainer.max_epochs=3")
    assert rates == [0.5] * 10 + [0.05] * 5
    assert run("--config=lightning_logs/version_0/config.yaml") == rates
    checkpoint = next(Path("lightning_logs/version_0/checkpoints").iterdir())
    resumed = run(
        "--config=lightning_logs/version_0/config.yaml", f"--ckpt_path={checkpoint}", "--trainer.max_epochs=4"
    )
    assert resumed == pytest.approx([0.005] * 5)


class TwoOptimizers(ByHand):
    train_dataloader = cli_app.App.train_dataloader


def test_two_schedule_callbacks():
    second = [SCHEDULE, "--trainer.callbacks.optimizer_idx=1", "--trainer.callbacks.schedule=constant"]
    model = cli_app.main(["fit", SCHEDULE, *second], model=TwoOptimizers).model
    assert model.lrs == pytest.approx([cosine(t, 10) for t in range(10)]) and model.second == [1] * 4


def test_short_flags_are_off_until_used():
    assert run(short=True) == [1] * 10
    assert run("--lr_schedule.schedule=linear", "--lr_schedule.warmup=50%", short=True) == pytest.approx(HALF_WARMUP)
    assert run("--config=lightning_logs/version_1/config.yaml", short=True) == pytest.approx(HALF_WARMUP)


@pytest.mark.parametrize(
    "flags",
    [
        [RANGE_TEST, "--trainer.callbacks.apply=true", SCHEDULE, "--trainer.callbacks.warmup=2"],
        [SCHEDULE, "--trainer.callbacks.lr=0.5", RANGE_TEST, "--trainer.callbacks.apply=true"],
        [RANGE_TEST, "--trainer.callbacks.apply=true"],
        ["--lr_range_test.apply=true", "--lr_schedule.warmup=2"],
        ["--lr_range_test.apply=true", "--lr_schedule.lr=0.5"],
    ],
)
def test_the_printed_override_repeats_the_run_without_the_test(flags):
    short = flags[0].startswith("--lr_")
    with console() as lines:
        applied = run("--model.lr=1.5e-3", *flags, short=short)
    override = shlex.split("\n".join(lines).partition("without the test, add: ")[2].splitlines()[0])
    assert (
        max(applied) == json.loads(Path("lightning_logs/version_0/lr_range_test/result.json").read_text())["suggestion"]
    )
    assert run("--model.lr=1.5e-3", *flags, *override, short=short) == applied
    assert not Path("lightning_logs/version_1/lr_range_test").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--trainer.callbacks.help=lightning_lrsched.LRScheduleCallback"], "How long the rate rises"),
        (["--trainer.callbacks.help=lightning_lrsched.LRRangeTestCallback"], "The first rate of the sweep"),
        ([SCHEDULE, "--trainer.callbacks.warmup=5%", RANGE_TEST, "--print_config"], "warmup: 5%"),
        (["--lr_schedule.help"], "--lr_schedule.warmup"),
        (["--help"], "--lr_range_test"),
    ],
)
def test_help_and_print_config(flags, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(*flags, short=True)
    assert expected in " ".join(capsys.readouterr().out.split()).replace("init_args.", "")


def test_a_config_saved_by_the_first_release():
    if "enable_autolog_hparams" not in inspect.signature(Trainer).parameters:
        pytest.skip("the configs hold options of a newer Trainer")
    assert run(f"--config={FIXTURES / 'v1/config.yaml'}") == pytest.approx(HALF_WARMUP)
    with_short_flags = run(f"--config={FIXTURES / 'v1/config_with_short_flags.yaml'}", short=True)
    assert with_short_flags == pytest.approx([1] * 6 + [1, 0.75] * 2)


@pytest.mark.parametrize("folder", ["v3", "v4"])
def test_a_released_config_with_all_four_callbacks(folder):
    if not {"enable_autolog_hparams", "model_registry"} <= inspect.signature(Trainer).parameters.keys():
        pytest.skip("the config holds options of a newer Trainer")
    model = cli_app.main(["fit", f"--config={FIXTURES / folder / 'config.yaml'}"], short=True).model
    assert model.lrs == pytest.approx(HALF_WARMUP) and model.values("eps") == [1e-3] * 10
    assert sum(type(each).__module__.startswith("lightning_lrsched") for each in model.trainer.callbacks) == 4


def test_a_value_and_a_test_of_all_optimizers_from_flags_and_then_from_the_saved_config():
    value = ["+=lightning_lrsched.ValueScheduleCallback", ".target=optimizer.eps", ".schedule=Linear"]
    value += [".schedule.start=1e-3", ".schedule.end=0.5", ".total=320 samples"]
    test = ["+=lightning_lrsched.LRRangeTestCallback", ".optimizer_idx=all", ".num_steps=20", ".trials=0"]
    flags = [f"--trainer.callbacks{flag}" for flag in value + test]
    for arguments in (flags, ["--config=lightning_logs/version_0/config.yaml"]):
        model = cli_app.main(["fit", *arguments]).model
        assert model.values("eps") == pytest.approx([1e-3 + 0.499 * min(t / 5, 1) for t in range(10)])


@pytest.mark.parametrize(
    "flag", ["--lr_guard=true", "--lr_guard=LRGuardCallback", "--lr_guard.factor=25%", "--lr_guard.max_rollbacks=1e1"]
)
def test_the_guard_from_a_flag_and_then_from_the_saved_config(flag):
    for arguments in ([flag], ["--config=lightning_logs/version_0/config.yaml"]):
        callbacks = cli_app.main(["fit", *arguments], short=True).trainer.callbacks
        assert [each.rollbacks for each in callbacks if type(each).__name__ == "LRGuardCallback"] == [[]]
