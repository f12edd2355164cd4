"""The three forecasting libraries, each with nothing but the callbacks."""

import pickle
import re

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer, seed_everything

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, RangeTestResult
from tests.helpers import console, cosine, no_warning

pytestmark = pytest.mark.integrations

UPDATES, PER_EPOCH = 60, 5
WAVE = np.sin(np.arange(175) / 5).astype("float32")
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def neuralforecast_model(callbacks):
    import pandas as pd
    from neuralforecast import NeuralForecast
    from neuralforecast.models import MLP

    sizes = {"h": 4, "input_size": 12, "hidden_size": 16, "windows_batch_size": 32}
    model = MLP(**sizes, max_steps=UPDATES, num_lr_decays=3, val_check_steps=20, callbacks=callbacks, **QUIET)
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(pd.DataFrame({"unique_id": "a", "ds": range(len(WAVE)), "y": WAVE}), val_size=8)
    return forecaster


def neuralforecast(callbacks):
    return neuralforecast_model(callbacks).predict()["MLP"].to_numpy()


def darts_model(callbacks):
    from darts import TimeSeries
    from darts.models import NBEATSModel

    own = {"lr_scheduler_cls": torch.optim.lr_scheduler.StepLR, "lr_scheduler_kwargs": {"step_size": 4, "gamma": 0.5}}
    options = {"n_epochs": UPDATES // PER_EPOCH, "pl_trainer_kwargs": {"callbacks": callbacks, **QUIET}, **own}
    model = NBEATSModel(12, 4, num_stacks=1, layer_widths=16, dropout=0.1, random_state=0, **options)
    return model.fit(TimeSeries.from_values(WAVE))


def darts(callbacks):
    return darts_model(callbacks).predict(4).values()


def time_series():
    import pandas as pd
    from pytorch_forecasting import TimeSeriesDataSet

    table = pd.DataFrame({"t": range(len(WAVE)), "y": WAVE, "series": "a"})
    lengths = {"max_encoder_length": 12, "max_prediction_length": 4}
    return TimeSeriesDataSet(table, "t", "y", ["series"], time_varying_unknown_reals=["y"], **lengths)


def pytorch_forecasting(callbacks):
    from pytorch_forecasting import NBeats

    seed_everything(0)
    data = time_series()
    model = NBeats.from_dataset(data, widths=[16, 16])
    trainer = Trainer(max_epochs=UPDATES // PER_EPOCH, callbacks=callbacks, **QUIET)
    trainer.fit(model, data.to_dataloader(batch_size=32), data.to_dataloader(train=False))
    return model.predict(data, trainer_kwargs={"accelerator": "cpu"}).numpy()


LIBRARIES = [neuralforecast, darts, pytorch_forecasting]


def forecast_and_result(library, callbacks):
    """The result is found as a user would find it, since the library may have trained with copies."""
    with console() as lines, no_warning():
        forecast = library(callbacks)
    (path,) = re.findall(r"saved to (.*)", "\n".join(lines))
    return forecast, RangeTestResult.load(path)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_test_and_then_the_cosine(library, used):
    callbacks = [LRRangeTestCallback(apply=True), LRScheduleCallback("cosine", replace_scheduler=True)]
    forecast, result = forecast_and_result(library, callbacks)
    assert used[: len(result.lrs)] == result.lrs and np.isfinite(forecast).all()
    assert used[result.updates :] == pytest.approx([result.suggestion * cosine(t, UPDATES) for t in range(UPDATES)])
    assert len(pickle.dumps(callbacks[:2])) < 20_000


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("options", [{}, {"budget": 1000}], ids=["default", "budget"])
def test_without_apply_the_forecast_has_the_same_bits(library, options):
    forecast, result = forecast_and_result(library, [LRRangeTestCallback(**options)])
    assert result.trials and forecast.tobytes() == library([]).tobytes()


@pytest.mark.parametrize("library", [neuralforecast, darts])
def test_apply_alone_rescales_the_librarys_step_decay(library, used):
    _, result = forecast_and_result(library, [LRRangeTestCallback(apply=True)])
    assert used[result.updates :] == pytest.approx([result.suggestion * 0.5 ** (t // 20) for t in range(UPDATES)])


def test_apply_alone_rescales_pytorch_forecastings_plateau(used):
    from pytorch_forecasting import NBeats

    class NeverImproves(NBeats):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1.0, batch_size=1)

    def library(callbacks):
        data = time_series()
        model = NeverImproves.from_dataset(data, widths=[16, 16], reduce_on_plateau_patience=0)
        trainer = Trainer(max_epochs=4, callbacks=callbacks, **QUIET)
        trainer.fit(model, data.to_dataloader(batch_size=32), data.to_dataloader(train=False))

    _, result = forecast_and_result(library, [LRRangeTestCallback(apply=True)])
    shares = [share for share in (1, 1, 0.5, 0.25) for _ in range(PER_EPOCH)]
    assert used[result.updates :] == pytest.approx([result.suggestion * share for share in shares])


def both():
    return [LRRangeTestCallback(apply=True, trials=0), LRScheduleCallback("cosine", replace_scheduler=True)]


def test_neuralforecast_saves_loads_and_fits_again(used):
    from neuralforecast import NeuralForecast

    forecaster = neuralforecast_model(both())
    forecaster.save("saved")
    assert NeuralForecast.load("saved").predict().equals(forecaster.predict())
    with no_warning():
        forecaster.fit()
    peak = forecaster.models[0].trainer_kwargs["callbacks"][0].result.suggestion
    assert used[-UPDATES:] == pytest.approx([peak * cosine(t, UPDATES) for t in range(UPDATES)])


def test_darts_loads_by_the_manuals_two_cures():
    model = darts_model(both())
    model.save("whole.pt")
    model.save("clean.pt", clean=True)
    with pytest.raises(RuntimeError, match="not allow-listed"):
        model.load("whole.pt")
    for loaded in (model.load("whole.pt", trusted=True), model.load("clean.pt")):
        assert loaded.predict(4, model.training_series) == model.predict(4)
