import pytest
import torch

from lightning_lrsched import LRRangeTestCallback
from lightning_lrsched._snapshot.snapshot import Snapshot
from lightning_lrsched._snapshot.storage import FolderStore, MemoryStore
from tests.helpers import fit, loader
from tests.package import Callback, ModelCheckpoint
from tests.range_test.scenarios import CALLS, SCENARIOS, SHORT, Net, Scenario, differences, trace


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_seeded_fit_ends_with_the_same_bits(name):
    assert differences(SCENARIOS[name])[0] == []


@pytest.mark.parametrize("name", ["our schedule", "callbacks with state"])
def test_the_order_of_the_callbacks_does_not_matter(name):
    assert differences(SCENARIOS[name], order=-1)[0] == []


def test_trials_are_part_of_what_is_undone():
    changed, result = differences(SCENARIOS["state of every sort"])
    assert len(result.trials) == 2 and changed == []


def test_the_comparison_sees_one_random_draw():
    class Draws(Callback):
        def on_train_start(self, *_):
            torch.rand(1)

    assert trace(Scenario())[0]["weights"] != trace(Scenario(), Draws())[0]["weights"]


def test_it_skips_itself_under_fast_dev_run():
    callback = LRRangeTestCallback()
    assert fit(Net(), callback, fast_dev_run=2).global_step == 2
    assert callback.result is None


@pytest.mark.parametrize("step", [4, 10])
def test_on_resume_it_skips_itself_and_the_result_stays_readable(step):
    first, second = LRRangeTestCallback(**SHORT), LRRangeTestCallback(**SHORT)
    fit(Net(), [first, ModelCheckpoint("ckpt", "{step}", every_n_train_steps=2, save_top_k=-1)], max_epochs=2)
    CALLS.clear()
    fit(Net(), second, max_epochs=2, ckpt_path=f"ckpt/step={step}.ckpt")
    assert len(CALLS) == 20 - step
    assert second.result == first.result


def test_stop_after_makes_no_update_and_writes_no_checkpoint(tmp_path):
    model, callback = Net(), LRRangeTestCallback(**SHORT, stop_after=True)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    trainer = fit(model, [callback, ModelCheckpoint("ckpt", save_last=True)], val=loader(1), enable_progress_bar=True)
    assert callback.result.suggestion is not None and trainer.global_step == 0 and trainer.state.finished
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize("store", [MemoryStore, lambda: FolderStore("scratch")])
def test_tensors_of_every_layout_come_back_in_place(store):
    with torch.inference_mode():
        inference = torch.rand(3)
    base = torch.rand(4, 6)
    tensors = [base[::2, 1:], torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last), inference]
    tensors += [torch.rand(5).bfloat16(), torch.tensor(2), torch.rand(3, dtype=torch.cfloat), torch.ones(0)]
    copies, places = [tensor.clone() for tensor in tensors], [tensor.data_ptr() for tensor in tensors]
    snapshot = Snapshot([tensors], store=store())
    with torch.inference_mode():
        for tensor in tensors:
            tensor.add_(1)
    tensors[3].resize_(2)
    snapshot.restore()
    assert all(map(torch.equal, tensors, copies))
    assert [tensor.data_ptr() for tensor in tensors] == places


def test_the_walk_is_bounded_and_leaves_data_uncopied():
    saved = []

    class Counts(MemoryStore):
        def save(self, tensor):
            saved.append(tensor.numel())
            return super().save(tensor)

    model = torch.nn.Linear(2, 2)
    model.records = [{"id": index} for index in range(300_000)]
    model.dataset = torch.utils.data.TensorDataset(torch.zeros(1_000_000, 2))
    model.tied = model.weight.detach()
    assert len(Snapshot([model], store=Counts()).objects) < 100
    assert sorted(saved) == [2, 4]
