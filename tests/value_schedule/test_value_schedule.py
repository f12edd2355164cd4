import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, ValueScheduleCallback
from lightning_lrsched.schedules import Cosine, ExponentialGrowth, Linear
from tests.helpers import Model, console, cosine, every_step, fit, loader, no_warning, on_ranks, one_warning
from tests.measured import At, Pair
from tests.package import pl


@dataclass(frozen=True)
class Fixed:
    tau: float = 1.0


class Annealed(Model):
    """`seen` has what each batch found."""

    def __init__(self, beta=7.0, read=lambda self: self.kl_weight, **options):
        super().__init__(**options)
        self.save_hyperparameters("beta")
        self.kl_weight, self.weights, self.config = 0, [1.0, 2.0], SimpleNamespace(inner={"tau": 1.0})
        self.criterion, self.dropout, self.name, self.flag, self.nothing = nn.Module(), nn.Dropout(), "a", True, None
        self.criterion.temperature, self.fixed, self.by_class = 1.0, Fixed(), {3: 1.0}
        self.register_buffer("buffer", torch.ones(3))
        self.register_buffer("count", torch.tensor(0))
        self.frozen = nn.Parameter(torch.tensor(1.0))
        self.read, self.seen = read, []

    @property
    def computed(self):
        return 1.0

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(float(self.read(self)))


TARGETS = {
    "kl_weight": lambda self: self.kl_weight,
    "self.criterion.temperature": lambda self: self.criterion.temperature,
    "hparams.beta": lambda self: self.hparams.beta,
    "dropout.p": lambda self: self.dropout.p,
    "weights[1]": lambda self: self.weights[1],
    "weights[-1]": lambda self: self.weights[1],
    "by_class[3]": lambda self: self.by_class[3],
    "config.inner.tau": lambda self: self.config.inner["tau"],
    "buffer": lambda self: self.buffer.mean(),
    "buffer.2": lambda self: self.buffer[2],
    "frozen": lambda self: self.frozen.detach(),
    "optimizer.eps": lambda self: self.trainer.optimizers[0].param_groups[1]["eps"],
    "optimizer.betas.1": lambda self: self.trainer.optimizers[0].param_groups[0]["betas"][1],
}


@pytest.mark.parametrize("target", TARGETS)
def test_each_batch_finds_its_value(target):
    model = Annealed(read=TARGETS[target], optimizer=torch.optim.Adam, ratios=(1, 1), lr=1e-3)
    callback, address = ValueScheduleCallback(target, Linear(0.1, 0.9), total="40%"), model.buffer.data_ptr()
    with no_warning():
        fit(model, callback)
    assert model.seen == pytest.approx([0.1, 0.3, 0.5, 0.7] + [0.9] * 6)
    assert callback.last_value == 0.9 and model.buffer.data_ptr() == address and model.lrs == [1e-3] * 10


@pytest.mark.parametrize(
    ("arguments", "options", "values"),
    [
        ({"schedule": 2, "warmup": 4}, {}, [0, 0.5, 1, 1.5, 2, 2, 2, 2]),
        ({"schedule": "2", "warmup": "32 samples"}, {}, [0, 0.5, 1, 1.5, 2, 2, 2, 2]),
        ({"schedule": "linear", "interval": "epoch"}, {}, [1] * 4 + [0.5] * 4),
        ({"schedule": "linear", "frequency": 2}, {}, [1, 1, 0.75, 0.75, 0.5, 0.5, 0.25, 0.25]),
        ({"schedule": "linear"}, {"accumulate_grad_batches": 2}, [1, 1, 0.75, 0.75, 0.5, 0.5, 0.25, 0.25]),
        ({"schedule": lambda p: 8 * p - 4}, {}, list(range(-4, 4))),
    ],
)
def test_clocks_preview_and_resume(arguments, options, values):
    whole, resumed, size = Annealed(), Annealed(), {"data": loader(4), "max_epochs": 2, **options}
    half = 4 // options.get("accumulate_grad_batches", 1)
    with no_warning():
        fit(whole, [ValueScheduleCallback("kl_weight", **arguments), every_step()], **size)
        fit(resumed, ValueScheduleCallback("kl_weight", **arguments), ckpt_path=f"ckpt/step={half}.ckpt", **size)
    assert whole.seen == values and resumed.seen == values[4:]
    preview = ValueScheduleCallback("x", **arguments).preview(epochs=2, batches_per_epoch=4, batch_size=8, **options)
    assert (
        preview.values == values[:: 4 // half] and list(preview.plot().axes[0].lines[0].get_ydata()) == preview.values
    )


def test_the_manual_clock():
    model, callback = Annealed(), ValueScheduleCallback("kl_weight", Linear(0, 1), interval="manual", total=2)
    fit(model, [At(2, lambda _: callback.step()), callback], loader(4))
    assert model.seen == [0, 0, 0.5, 0.5]


def test_a_resume_at_another_batch_size_has_no_jump():
    fit(Annealed(), [ValueScheduleCallback("kl_weight", Linear(0, 1)), every_step()], loader(8), max_epochs=2)
    model = Annealed()
    with one_warning("`kl_weight`: The rest of the schedule is fitted"):
        fit(
            model,
            ValueScheduleCallback("kl_weight", Linear(0, 1)),
            loader(4),
            max_epochs=2,
            ckpt_path="ckpt/step=8.ckpt",
        )
    assert model.seen == [0.5, 0.625, 0.75, 0.875]


def test_any_number_of_them_are_logged_beside_the_rate_and_leave_a_range_test_alone():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger, model = pl.loggers.TensorBoardLogger("logs"), Annealed(lr=0.1)
    values = [ValueScheduleCallback("kl_weight", Linear(0, 1)), ValueScheduleCallback("hparams.beta", Cosine(4, 0))]
    test = LRRangeTestCallback(num_steps=5, max_lr=0.01, method=lambda *_: 0.1)
    with console() as lines:
        fit(model, [*values, test, LRScheduleCallback()], loader(4), logger=logger, log_every_n_steps=1)
    events = EventAccumulator(logger.log_dir).Reload()
    assert [event.value for event in events.Scalars("value_schedule/kl_weight")] == model.seen == [0, 0.25, 0.5, 0.75]
    betas = [event.value for event in events.Scalars("value_schedule/hparams.beta")]
    assert betas == pytest.approx([4 * cosine(t, 4) for t in range(4)])
    assert "value_schedule/kl_weight_plan" in events.Tags()["images"]
    assert "value_schedule/hparams.beta: Cosine(start=4.0), values 4 to 0, total 4 steps, interval step" in lines
    copy = pickle.loads(stored := pickle.dumps(values[0]))
    assert len(stored) < 3000 and copy.last_value == 1 and copy.state_dict() == values[0].state_dict()


class TwoDecays(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.param_groups[1]["weight_decay"] = 0.0
        return optimizer


@pytest.mark.parametrize("order", [1, -1])
def test_an_absolute_weight_decay_spares_groups_without_one_also_after_a_resume(order):
    def run(*others, **options):
        model = TwoDecays(ratios=(1, 1), weight_decay=0.04)
        callbacks = [ValueScheduleCallback("optimizer.weight_decay", Linear(0.4, 0), total=4), LRScheduleCallback()]
        with no_warning():
            fit(model, [*callbacks[::order], *others], loader(6), **options)
        assert set(model.values("weight_decay", 1)) == {0}
        return model.values("weight_decay")

    assert run(every_step()) == pytest.approx([0.4, 0.3, 0.2, 0.1, 0, 0])
    assert run(ckpt_path="ckpt/step=2.ckpt") == pytest.approx([0.2, 0.1, 0, 0])
    assert run(ckpt_path="ckpt/step=4.ckpt") == [0, 0]


def test_where_no_group_has_a_decay_all_get_it_and_so_do_new_groups_and_optimizers():
    model = Model()
    add = At(1, lambda trainer: trainer.optimizers[0].add_param_group({"params": [nn.Parameter(torch.ones(1))]}))
    replace = At(3, lambda trainer: setattr(trainer, "optimizers", [model.configure_optimizers()]))
    with no_warning():
        fit(model, [add, replace, ValueScheduleCallback("optimizer.weight_decay", Linear(0, 0.5))], loader(5))
    assert model.values("weight_decay") == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
    assert model.values("weight_decay", 1) == pytest.approx([0.1, 0.2])


def test_a_key_of_several_optimizers():
    model = Pair()
    trainer = fit(model, ValueScheduleCallback("optimizer.momentum", Linear(0.85, 0.95), total=5, optimizer_idx="all"))
    assert [optimizer.param_groups[0].get("momentum") for optimizer in trainer.optimizers] == [0.95, None]


def test_the_plan_line_has_the_real_decay_and_momentum():
    schedule = LRScheduleCallback(weight_decay=Cosine(0.04, 0.4), momentum=Linear(0.95, 0.85))
    with console() as lines:
        fit(Model(weight_decay=0.04, momentum=0.9), schedule)
    (line,) = [line for line in lines if line.startswith("lr_schedule")]
    assert "weight decay 0.0016 to 0.016 (0.04 times Cosine(" in line and "momentum 0.95 to 0.85" in line


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("kl_wieght", "nearest one is 'kl_weight'"),
        ("criterion.temp", "nearest one is 'criterion.temperature'"),
        ("criterio.temperature", "nearest one is 'criterion.temperature'"),
        ("temperature", "nearest one is 'criterion.temperature'"),
        ("beta", "nearest one is 'hparams.beta'"),
        ("hparams.betta", "nearest one is 'hparams.beta'"),
        ("optimizer.weightdecay", "nearest one is 'optimizer.weight_decay'"),
        ("weights.5", "does not exist"),
        *[(name, "not a number") for name in ("name", "flag", "nothing", "net", "weights", "optimizer.nesterov")],
        ("weights", "Name one: 'weights.0'"),
        ("fixed.tau", "cannot be set"),
        ("count", "float tensor"),
        ("computed", "no setter"),
    ],
)
def test_a_bad_target_is_an_error_before_the_first_batch(target, message):
    model = Annealed()
    with pytest.raises(ValueError, match=message):
        fit(model, ValueScheduleCallback(target, "linear"))
    assert model.seen == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("optimizer.lr", "linear"), "LRScheduleCallback"),
        (("", "linear"), "dotted path"),
        ((Linear(), "x"), "must be text"),
        (("x", ExponentialGrowth(1)), "is for a rate"),
        (("x", "lineer"), "Did you mean 'linear'"),
    ],
)
def test_errors_at_construction(arguments, message):
    with pytest.raises(ValueError, match=message):
        ValueScheduleCallback(*arguments)


def test_two_writers_of_one_value_are_refused():
    value = ValueScheduleCallback("optimizer.weight_decay", "linear")
    with pytest.raises(ValueError, match=r"Both.*weight_decay=\.\.\."):
        fit(Model(weight_decay=0.1), [value, LRScheduleCallback(weight_decay="cosine")])
    with pytest.raises(ValueError, match="Two callbacks would write"):
        fit(Model(), [value, ValueScheduleCallback("optimizer.weight_decay", "cosine", optimizer_idx="all")])
    with pytest.raises(RuntimeError, match=r"more than one.*ValueScheduleCallback"):
        fit(Annealed(), [ValueScheduleCallback("kl_weight", curve) for curve in ("linear", "cosine")])


def test_another_writer_and_a_dead_clock_are_told():
    overwrite = At(3, lambda trainer: setattr(trainer.lightning_module, "kl_weight", 5))
    with one_warning("`kl_weight`: Something else has set it to 5, where the schedule had 0.7"):
        fit(Annealed(), [overwrite, ValueScheduleCallback("kl_weight", "linear")])
    with one_warning("`kl_weight`: The schedule's clock has not ticked"):
        fit(Annealed(), ValueScheduleCallback("kl_weight", "linear", interval="manual", total=5))


def test_a_tensor_that_is_too_coarse_for_its_curve_is_told():
    model = Annealed()
    model.register_buffer("decay", torch.tensor(1, dtype=torch.bfloat16))
    with one_warning("torch.bfloat16 holds only a few values between 0.996 and 1"):
        fit(model, ValueScheduleCallback("decay", Cosine(0.996, 1)))


def test_the_plan_line_names_an_attribute_that_a_hyperparameter_leaves_as_it_is():
    model = Annealed()
    model.beta = 7.0
    with console() as lines:
        fit(model, ValueScheduleCallback("hparams.beta", "linear"))
    assert any(line.endswith("attribute `beta` stays as it is") for line in lines)


def test_adams_momentum_is_found_under_its_own_name():
    with pytest.raises(ValueError, match=r"nearest one is 'optimizer\.betas\.0'"):
        fit(Model(torch.optim.Adam), ValueScheduleCallback("optimizer.momentum", "linear"))


def test_a_kept_optimizer_remembers_which_groups_had_a_decay():
    model = TwoDecays(ratios=(1, 1), weight_decay=0.04)
    optimizer = model.configure_optimizers()
    model.configure_optimizers = lambda: optimizer
    for _ in range(2):
        fit(model, [ValueScheduleCallback("optimizer.weight_decay", Linear(0.4, 0)), LRScheduleCallback()], loader(2))
    assert model.values("weight_decay") == [0.4, 0.2] * 2 and model.values("weight_decay", 1) == [0] * 4


def on_a_rank():
    model, value = Annealed(read=TARGETS["buffer"]), ValueScheduleCallback("buffer", Linear(0, 1), total="64 samples")
    model.frozen.requires_grad_(False)
    fit(model, value, loader(8), strategy="ddp", devices=2)
    return model.seen


def test_on_two_ranks():
    assert on_ranks(2, on_a_rank) == [[0, 0.25, 0.5, 0.75]] * 2
