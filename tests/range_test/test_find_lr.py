import copy
import os
from functools import partial

import pytest
import torch
import transformers
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_lrsched import LRRangeTestCallback, RangeTestResult, find_lr
from tests.helpers import Model, X, Y, fit, loader
from tests.range_test.scenarios import digest

find = partial(
    find_lr, num_steps=40, min_lr=1e-5, trials=0, device="cpu", trainer_kwargs={"enable_progress_bar": False}
)
FIRST_LOSS = {"shuffle": False, "batch_size": 64}


def test_the_model_comes_back_as_it_went_in_and_nothing_is_written():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(X).sum().backward()
    optimizer.step()
    model.eval()
    data = DataLoader(TensorDataset(X, Y), 32, shuffle=True, generator=torch.Generator())

    def state():
        gradients, modes = [p.grad for p in model.parameters()], [part.training for part in model.modules()]
        generators = [torch.get_rng_state(), data.generator.get_state()]
        return digest([model.state_dict(), optimizer.state_dict(), gradients, modes, generators])

    before = state()
    result = find(model, data, optimizer=optimizer, trials=3, trial_steps=10)
    assert state() == before and os.listdir() == []
    assert result.suggestion is not None and [trial.updates for trial in result.trials] == [10] * 3


def test_a_lightning_module_gives_the_callbacks_result_and_is_detached_again():
    model, callback = Model(), LRRangeTestCallback(1e-5, num_steps=40, trials=0, stop_after=True)
    result = find(model, loader(16, 32))
    assert model._trainer is None and model.used == []
    fit(model, callback, loader(16, 32))
    assert result == callback.result


def test_the_default_losses():
    classifier, regressor = nn.Linear(8, 2), nn.Linear(8, 1)
    expected = (
        nn.functional.cross_entropy(classifier(X[:64]), Y[:64]),
        (regressor(X[:64])[:, 0] - X[:64, 0]).square().mean(),
    )
    assert find(classifier, TensorDataset(X, Y), **FIRST_LOSS).losses[0] == pytest.approx(expected[0].item())
    assert find(regressor, TensorDataset(X, X[:, 0].double()), **FIRST_LOSS).losses[0] == pytest.approx(
        expected[1].item()
    )


def test_a_loss_function_an_optimizer_class_and_dict_rows():
    model, rows = nn.Linear(8, 8), [{"features": row, "target": row, "note": "text"} for row in X]
    result = find(model, rows, loss_fn=nn.L1Loss(), optimizer=torch.optim.RMSprop, **FIRST_LOSS)
    assert result.losses[0] == pytest.approx((model(X[:64]) - X[:64]).abs().mean().item())


@pytest.mark.parametrize("as_loader", [False, True])
def test_a_hugging_face_model_gets_only_the_columns_that_it_accepts(as_loader):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=9, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    model, ids = transformers.BertForSequenceClassification(config), (X > 0).long() + Y[:, None]
    rows = [{"input_ids": ids[i], "label": int(Y[i]), "idx": i, "sentence": "spare"} for i in range(len(X))]
    if not as_loader:
        rows = [row | {"input_ids": row["input_ids"].tolist(), "ragged": [0] * (row["idx"] % 3)} for row in rows]
    result = find(model, DataLoader(rows, 64) if as_loader else rows, **FIRST_LOSS)
    assert result.losses[0] == pytest.approx(model(input_ids=ids[:64], labels=Y[:64]).loss.item())


def test_files_go_to_a_named_folder_and_the_result_shows_its_figure():
    result = find(nn.Linear(8, 2), TensorDataset(X, Y), output_dir="out")
    assert RangeTestResult.load("out/result.json") == result == copy.deepcopy(result)
    assert result._repr_png_().startswith(b"\x89PNG")
    axes = Figure().add_subplot()
    assert result.plot(axes) is axes.figure and axes.get_xscale() == "log"
    assert [result.suggestion] * 2 in [list(line.get_xdata()) for line in axes.lines]


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (nn.Linear(8, 2), TensorDataset(X), {}, "no target"),
        (nn.Linear(8, 3), TensorDataset(X, X), {}, "Pass `loss_fn=`"),
        (nn.Linear(8, 2), (X, Y), {}, "TensorDataset"),
        (nn.Linear(8, 2), loader(), {"apply": True}, "only returns a result"),
        (nn.Linear(8, 2), loader(), {"optimizer": torch.optim.SGD([torch.zeros(1)])}, "none of the model's"),
        (Model(), loader(), {"loss_fn": nn.MSELoss()}, "Leave `loss_fn` out"),
    ],
)
def test_bad_input(model, data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        find(model, data, **options)


def test_a_module_that_sizes_its_own_scheduler_and_draws_its_weights_at_the_start():
    class Usual(Model):
        def on_fit_start(self):
            nn.init.normal_(self.net[0].weight)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [
                torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, self.trainer.estimated_stepping_batches)
            ]

    model = Usual()
    before = digest(model.state_dict())
    assert len(find(model, loader()).lrs) > 10 and digest(model.state_dict()) == before


def test_a_hugging_face_model_supplies_its_loss_for_tuples_too():
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=8, n_layer=1, n_head=1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    model, ids = transformers.GPT2LMHeadModel(config), (X > 0).long()
    result = find(model, TensorDataset(ids, ids), **FIRST_LOSS)
    assert result.losses[0] == pytest.approx(model(ids[:64], labels=ids[:64]).loss.item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 16)], ids=["dataset", "loader"])
def test_float64_targets_get_the_models_type(dtype, wrap):
    seen, x = set(), torch.randn(64, 4, dtype=dtype)

    def loss_fn(output, target):
        seen.add(target.dtype)
        return nn.functional.mse_loss(output, target)

    data = wrap(TensorDataset(x, x.sum(1, keepdim=True).double()))
    find_lr(nn.Linear(4, 1, dtype=dtype), data, loss_fn=loss_fn, num_steps=5, trials=0)
    assert seen == {dtype}
