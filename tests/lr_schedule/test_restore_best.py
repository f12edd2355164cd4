import pytest

from lightning_lrsched import LRGuardCallback, LRScheduleCallback, Plateau
from tests.guard.runs import Learner, States, Stream, assert_same
from tests.helpers import fit, no_warning, on_ranks, one_warning
from tests.package import ModelCheckpoint, strategies
from tests.range_test.scenarios import digest

SCORES = [5, 3, 4, 4, 4, 4, 2, 4, 4, 4]  # drops after the epochs 3, 5 and 8, whose best checks are 1, 1 and 6


class Scripted(Learner):
    def validation_step(self, batch, batch_idx):
        self.log("score", float(SCORES[self.current_epoch]))


class ScriptedInTraining(Learner):
    def on_train_epoch_end(self):
        self.log("score", float(SCORES[self.current_epoch]))


def run(*others, model=Scripted, batches=4, min_lr=0, **options):
    model, states = model(), States()
    schedule = LRScheduleCallback(
        "constant", plateau=Plateau("score", patience=1, factor=0.5, min_lr=min_lr, restore_best=True)
    )
    data = Stream(batches)
    data.index = options.pop("first_batch", 0)
    fit(model, [schedule, states, *others], data, Stream(1), **{"max_epochs": 10, **options})
    return model, states.by_step


def saver():
    return ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1)


@pytest.mark.parametrize("model", [Scripted, ScriptedInTraining])
def test_each_drop_goes_back_to_the_best_check(model):
    with no_warning():
        model, states = run(model=model)
    for drop, best in ((3, 1), (5, 1), (8, 6)):
        assert_same(states[4 * drop + 4], states[4 * best + 4])
    assert model.lrs[::4] == [0.02] * 4 + [0.01] * 2 + [0.005] * 3 + [0.0025]
    assert digest(states[12]) != digest(states[8])


@pytest.mark.parametrize("epoch", [1, 3])
def test_a_resume_from_a_checkpoint_that_has_the_best_state(epoch):
    whole, _ = run(saver())
    with no_warning():
        resumed, _ = run(ckpt_path=f"ckpt/epoch={epoch}.ckpt", first_batch=4 * epoch + 4)
    assert_same(resumed.state_dict(), whole.state_dict())


def test_a_resume_from_another_says_that_it_cannot_go_back():
    whole, _ = run(saver())
    with one_warning("cannot go back to the best check, at which score was 3"):
        resumed, states = run(ckpt_path="ckpt/epoch=2.ckpt")
    assert resumed.lrs == whole.lrs[12:]
    assert_same(states[36], states[28])


def test_the_guard_does_not_take_it_for_a_failure():
    guard = LRGuardCallback()
    with no_warning():
        assert_same(run(guard, batches=12)[0].state_dict(), run(batches=12)[0].state_dict())


def _on_two_ranks():
    states = run(strategy=strategies.DDPStrategy(), devices=2)[1]
    return digest(states[16]), digest(states[8])


def test_two_ranks():
    first, second = on_ranks(2, _on_two_ranks)
    assert first == second and first[0] == first[1], first


def test_at_the_floor_there_is_no_drop_and_so_no_going_back():
    model, states = run(min_lr=0.01)
    assert model.lrs[-1] == 0.01 and digest(states[16]) == digest(states[8]) != digest(states[24])
