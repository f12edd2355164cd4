"""Each logger is tested by reading back what it really wrote."""

import csv
import inspect
import json
import os
import re
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, RangeTestResult
from tests.helpers import Model, console, every_step, fit, loader, no_warning, our_warnings
from tests.package import LearningRateMonitor, loggers
from tests.range_test.scenarios import Gan

PNG = b"\x89PNG"


@pytest.fixture
def mlflow():
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
    pytest.importorskip("mlflow")


@pytest.fixture
def wandb(tmp_path):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CACHE_DIR=str(tmp_path))
    return pytest.importorskip("wandb")


def main_job(logger, order=1, **options):
    torch.manual_seed(0)
    model, test = Model(torch.optim.Adam, 1e-6), LRRangeTestCallback(1e-5, 10, 40, apply=True)
    callbacks = [test, LRScheduleCallback(warmup="20%", momentum=(0.95, 0.85))][::order]
    fit(model, callbacks, loader(10, 32), logger=logger, log_every_n_steps=1, **options)
    return model, test.result


def events(logger):
    return EventAccumulator(logger.log_dir, {"scalars": 0, "images": 0, "tensors": 0}).Reload()


@pytest.mark.parametrize("order", [1, -1])
def test_tensorboard(order):
    logger = loggers.TensorBoardLogger("logs")
    model, result = main_job(logger, order)
    written = events(logger)

    def scalars(name):
        return [event.value for event in written.Scalars(name)]

    assert max(model.lrs) == result.suggestion > 1e-3
    assert scalars("lr_range_test/suggested_lr") == pytest.approx([result.suggestion])
    assert scalars("lr_range_test/sweep_loss") == pytest.approx(result.losses)
    assert scalars("lr_range_test/sweep_lr") == pytest.approx(result.lrs)
    assert scalars("lr_schedule/lr") == pytest.approx(model.lrs)
    assert scalars("lr_schedule/momentum") == pytest.approx([betas[0] for betas in model.values("betas")])
    assert [event.step for event in written.Scalars("lr_schedule/lr")] == list(range(10))
    for name in ("lr_range_test/curve", "lr_schedule/plan"):
        assert written.Images(name)[0].encoded_image_string.startswith(PNG)
    (summary,) = written.Tensors("lr_range_test/summary/text_summary")
    assert f"suggested lr {result.suggestion:.3g}" in summary.tensor_proto.string_val[0].decode()
    assert RangeTestResult.load(f"{logger.log_dir}/lr_range_test/result.json") == result


def test_a_users_text_stays_text_in_tensorboard():
    def rule(lrs, losses):
        return 0.1

    rule.__name__ = "x\n# <b>y</b>"
    logger = loggers.TensorBoardLogger("logs")
    fit(Model(), LRRangeTestCallback(num_steps=5, method=rule), logger=logger)
    text = events(logger).Tensors("lr_range_test/summary/text_summary")[0].tensor_proto.string_val[0].decode()
    assert "<b>y</b>" in text and all(line.startswith("    ") for line in text.splitlines())


def column(logger, name):
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def test_csv_beside_tensorboard():
    first, second = loggers.CSVLogger("csv"), loggers.TensorBoardLogger("logs")
    model, result = main_job([first, second], accumulate_grad_batches=2)
    assert column(first, "lr_range_test/suggested_lr") == [(0, result.suggestion)]
    assert column(first, "lr_schedule/lr") == list(enumerate(model.lrs))
    assert events(second).Images("lr_range_test/curve")
    assert Path(first.log_dir, "lr_range_test/curve.png").read_bytes().startswith(PNG)


def test_lightnings_rate_monitor_sees_the_same_rates():
    model, logger = Model(), loggers.CSVLogger("csv")
    fit(model, [LearningRateMonitor("step"), LRScheduleCallback(warmup=2)], logger=logger, log_every_n_steps=1)
    assert column(logger, "lr-SGD") == column(logger, "lr_schedule/lr") == list(enumerate(model.lrs))


def test_mlflow(tmp_path, mlflow):
    logger = loggers.MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns")
    model, result = main_job(logger)
    client = logger.experiment
    assert client.get_run(logger.run_id).data.metrics["lr_range_test/suggested_lr"] == result.suggestion
    assert [metric.value for metric in client.get_metric_history(logger.run_id, "lr_schedule/lr")] == model.lrs
    assert Path(client.download_artifacts(logger.run_id, "lr_range_test/curve.png")).read_bytes().startswith(PNG)


def test_wandb_offline(tmp_path, wandb):
    _, result = main_job(loggers.WandbLogger(save_dir=tmp_path, offline=True))
    wandb.finish()
    wandb.teardown()
    (run,) = tmp_path.glob("wandb/offline-run-*")
    record = next(run.glob("*.wandb")).read_bytes()
    after_the_key = [part[:40] for part in record.split(b"lr_range_test/suggested_lr")[1:]]
    assert any(json.dumps(result.suggestion).encode() in part for part in after_the_key)
    assert next(run.rglob("lr_range_test/curve*.png")).read_bytes().startswith(PNG)


def test_wandb_watch_hears_nothing_of_the_test(tmp_path, wandb):

    def histograms(folder, callbacks):
        model, logger = Model(), loggers.WandbLogger(save_dir=tmp_path / folder, offline=True)
        logger.watch(model, log="all", log_freq=3, log_graph=False)
        trainer = fit(model, callbacks, loader(7), logger=logger, log_every_n_steps=1)
        wandb.finish()
        wandb.teardown()  # only then is the record whole
        record = next(tmp_path.glob(f"{folder}/wandb/offline-run-*/*.wandb")).read_bytes()
        return trainer.global_step, len(re.findall(rb"gradients/\w*net.0.weight", record))

    for folder in ("plain", "tested"):
        (tmp_path / folder).mkdir()
    plain = histograms("plain", [])
    tested = histograms("tested", [LRRangeTestCallback(num_steps=10, trials=0)])
    assert tested == plain and plain[1] > 0


def offline_comet(folder):
    # Not `online=False`, with which Lightning switches the experiment off altogether.
    os.environ.update(COMET_START_ONLINE="false", COMET_DISABLE_AUTO_LOGGING="1", COMET_ERROR_TRACKING_ENABLE="false")
    pytest.importorskip("comet_ml")
    if "online" not in inspect.signature(loggers.CometLogger).parameters:
        pytest.skip("this Lightning's logger is for an older Comet")
    silent = dict.fromkeys(("log_env_details", "log_git_metadata", "log_git_patch", "log_code"), False)
    return loggers.CometLogger(offline_directory=str(folder), auto_output_logging=None, **silent)


def test_two_comet_runs_keep_their_reports(tmp_path):
    made = []

    def new_logger():
        made.append(offline_comet(tmp_path))
        return made[-1]

    folders = two_reports(new_logger, lambda: made[-1].experiment.end())
    assert folders == [f"lr_range_test/{logger.version}" for logger in made]


def test_comet_offline(tmp_path):
    logger = offline_comet(tmp_path)
    experiment = logger.experiment
    _, result = main_job(logger)
    experiment.end()
    with zipfile.ZipFile(next(tmp_path.glob("*.zip"))) as archive:
        messages = [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
        metrics = {m["metric"]["metricName"]: m["metric"]["metricValue"] for m in messages if m.get("metric")}
        assert metrics["lr_range_test/suggested_lr"] == result.suggestion
        assert sum(archive.read(name).startswith(PNG) for name in archive.namelist()) == 2


def test_the_files_are_written_without_a_logger():
    _, result = main_job(False)
    assert RangeTestResult.load("lr_range_test/result.json") == result
    assert Path("lr_range_test/curve.png").read_bytes().startswith(PNG)


def two_reports(new_logger, after_each=lambda: None, **options):
    """The paths that the console gives for two runs in one folder. Each holds its own run's result."""
    tests = [LRRangeTestCallback(num_steps=points, method=lambda *_: 0.1) for points in (3, 4)]
    with console() as lines, no_warning():
        for test in tests:
            fit(Model(), test, loader(1), logger=new_logger(), **options)
            after_each()
    paths = re.findall(r"saved to (.*)", "\n".join(lines))
    assert [RangeTestResult.load(path) for path in paths] == [test.result for test in tests]
    return [os.path.relpath(os.path.dirname(path)) for path in paths]


@pytest.mark.parametrize(
    ("new_logger", "folders"),
    [
        (lambda: False, ["lr_range_test", "lr_range_test-v1"]),
        (lambda: loggers.CSVLogger(".", "a"), ["a/version_0/lr_range_test", "a/version_1/lr_range_test"]),
        (lambda: loggers.TensorBoardLogger(".", "a"), ["a/version_0/lr_range_test", "a/version_1/lr_range_test"]),
        (lambda: loggers.TensorBoardLogger(".", "a", "b"), ["a/b/lr_range_test", "a/b/lr_range_test-v1"]),
    ],
)
def test_two_runs_in_one_folder_keep_both_reports(new_logger, folders):
    assert two_reports(new_logger) == folders


def test_a_resumed_run_finds_its_folder_and_an_empty_one_is_free():
    def run(points, *callbacks, **options):
        test = LRRangeTestCallback(
            num_steps=points, method=lambda *_: 0.1, at_epochs=[0, 1], checkpoint_dir="lr_range_test"
        )
        with our_warnings():  # of the test at epoch 1, where the run is shorter
            fit(Model(), [test, *callbacks], loader(2), **options)

    run(3)
    run(4, every_step())
    run(4, max_epochs=2, ckpt_path="ckpt/step=2.ckpt")
    assert sorted(map(str, Path().glob("lr_range_test*/*.json"))) == [
        "lr_range_test-v1/result.json",
        "lr_range_test-v1/result_epoch1.json",
        "lr_range_test/result.json",
    ]


def test_a_test_that_is_repeated_on_one_trainer_keeps_both_reports():
    trainer = fit(Model(), LRRangeTestCallback(num_steps=3, method=lambda *_: 0.1, stop_after=True))
    trainer.fit(Model(), loader())
    assert len(list(Path().glob("lr_range_test*/result.json"))) == 2


@pytest.mark.parametrize("root", [".", "mlruns"])
def test_two_mlflow_runs_keep_their_reports_outside_its_store(tmp_path, root, mlflow):
    made = [loggers.MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns") for _ in range(2)]
    folders = two_reports(iter(made).__next__, default_root_dir=root)
    assert folders == [f"lr_range_test/{logger.run_id}" for logger in made]


def test_two_wandb_runs_keep_their_reports(wandb):
    made = (loggers.WandbLogger(offline=True, id=name) for name in "ab")
    folders = two_reports(made.__next__, wandb.finish)
    wandb.teardown()
    assert folders == ["lr_range_test/a", "lr_range_test/b"]


def test_mlflow_takes_any_names_of_groups(tmp_path, mlflow):
    names = [
        "enc",
        "enc/bias",
        "enc_bias",
        "head/",
        "../up",
        "编码",
        "解码",
        "x" * 300,
        "x" * 301,
        "dec/w",
        "dec",
        "a/../b",
    ]

    class Named(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            for index, name in enumerate(names):
                optimizer.add_param_group({"params": [torch.zeros(1)], "name": name, "lr": index + 2.0})
            optimizer.param_groups[0]["name"] = "first"
            return optimizer

    logger = loggers.MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns")
    fit(Named(), LRScheduleCallback("constant"), loader(1), logger=logger, log_every_n_steps=1)
    logged = logger.experiment.get_run(logger.run_id).data.metrics
    assert sorted(rate for name, rate in logged.items() if name.startswith("lr_schedule/lr_")) == list(range(1, 14))
    assert [logged[f"lr_schedule/lr_{name}"] for name in ("enc", "enc_bias", "dec/w")] == [2, 3, 11]


def test_a_remote_log_folder():
    _, result = main_job(False, default_root_dir="memory://run")
    assert RangeTestResult.load("memory://run/lr_range_test/result.json") == result
    assert fsspec.filesystem("memory").cat_file("/run/lr_range_test/curve.png").startswith(PNG)


def test_a_log_folder_that_cannot_be_written_is_one_warning():
    Path("file").touch()
    with our_warnings() as caught:
        model, result = main_job(False, default_root_dir="file/logs")
    assert len(caught) == 1 and "Could not write" in caught[0]
    assert len(model.lrs) == 10 and max(model.lrs) == result.suggestion


def test_a_second_optimizer_gets_a_suffix():
    logger, options = loggers.TensorBoardLogger("logs"), {"num_steps": 5, "method": lambda *_: 0.1, "stop_after": True}
    tests = [
        LRRangeTestCallback(monitor=name, optimizer_idx=i, **options) for i, name in enumerate(["d_loss", "g_loss"])
    ]
    fit(Gan(), tests[::-1], logger=logger)
    assert {"lr_range_test/curve", "lr_range_test/curve_optimizer1"} == set(events(logger).Tags()["images"])
    for test, name in zip(tests, ["result.json", "result_optimizer1.json"], strict=True):
        assert RangeTestResult.load(Path(logger.log_dir, "lr_range_test", name)) == test.result
