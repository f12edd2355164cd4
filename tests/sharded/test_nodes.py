"""Two launchers that share nothing but the network. Run as a module, this file is one of them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback
from tests.guard.runs import at
from tests.helpers import ROOT, free_port, our_warnings
from tests.package import CSVLogger, ModelCheckpoint
from tests.range_test.scenarios import SHORT
from tests.sharded.engines import Student, cases, real_rates, require, train
from tests.sharded.test_guard import times


def launch(engine):
    def run(*callbacks):
        model = Student(engine, is_noisy=False)
        return train(
            engine, [*callbacks, LRScheduleCallback()], 140, model, devices=1, num_nodes=2, logger=CSVLogger(".")
        )

    without = run()
    test, guard = LRRangeTestCallback(**SHORT, checkpoint_dir="scratch"), LRGuardCallback(checkpoint_dir="scratch")
    with real_rates() as rates, our_warnings() as texts:
        losses = run(test, at(65, times(-100, ranks=[1])), guard, ModelCheckpoint("ckpt", every_n_train_steps=66))
    return {
        "is_the_same_until_the_fault": losses[:65] == without[:65],
        "has_recovered": max(losses[-10:]) < 0.6,
        "shared": [test.result.to_json(), [event.step for event in guard.rollbacks], rates],
        "warnings": sum("best trial" not in text for text in texts),
    }


def on_node(node, port, engine):
    home, temporary = Path(f"node{node}", "work").resolve(), Path(f"node{node}", "tmp").resolve()
    home.mkdir(parents=True)
    temporary.mkdir()
    own = {"NODE_RANK": str(node), "MASTER_PORT": str(port), "TMPDIR": str(temporary), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", __name__, engine]
    done = subprocess.run(command, cwd=home, env=os.environ | own, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((home / "outcome.json").read_text())


@cases("DDP", "FSDP1", "ZeRO 3")
@pytest.mark.slow
def test_the_range_test_and_the_guard_on_two_nodes(engine):
    require(engine)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(on_node, (0, 1), [free_port()] * 2, [engine] * 2)
    assert second == first | {"warnings": 0}
    assert first["is_the_same_until_the_fault"] and first["has_recovered"]
    assert len(first["shared"][1]) == first["warnings"] == 1
    assert [path.parts[0] for path in Path().rglob("result.json")] == ["node0"]
    assert not list(Path().rglob("scratch/*")) and not list(Path().rglob("lr_guard_good*"))


if __name__ == "__main__":
    Path("outcome.json").write_text(json.dumps(launch(sys.argv[1])))
