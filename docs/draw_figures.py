"""Draws the figures of the manual: python docs/draw_figures.py"""

import os
import re
import shutil
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_lrsched import LRScheduleCallback
from lightning_lrsched import schedules as s

DOCS = Path(__file__).resolve().parent
IMAGES = DOCS / "images"
GALLERY = {
    '"constant", warmup="10%"': {"schedule": "constant", "warmup": "10%"},
    '"linear"': {"schedule": "linear"},
    '"cosine", warmup="10%"': {"schedule": "cosine", "warmup": "10%"},
    '"cosine", frequency=50': {"schedule": "cosine", "frequency": 50},
    '"half_cosine"': {"schedule": "half_cosine"},
    '"exponential", end=0.01': {"schedule": "exponential", "end": 0.01},
    '"exponential_growth", end=1': {"schedule": "exponential_growth", "end": 1, "lr": 0.01},
    "Polynomial(power=2)": {"schedule": s.Polynomial(power=2)},
    '"triangular"': {"schedule": "triangular"},
    '"trapezoid"': {"schedule": "trapezoid"},
    '"one_cycle"': {"schedule": "one_cycle"},
    'OneCycle(fall="linear")': {"schedule": s.OneCycle(fall="linear")},
    '"cosine_restarts"': {"schedule": "cosine_restarts"},
    "CosineRestarts(3, growth=2, decay=0.6)": {"schedule": s.CosineRestarts(3, growth=2, decay=0.6)},
    '"wsd", warmup="10%"': {"schedule": "wsd", "warmup": "10%"},
    '"inverse_sqrt", warmup="10%"': {"schedule": "inverse_sqrt", "warmup": "10%"},
    'Milestones(["50%", "75%"], 0.3)': {"schedule": s.Milestones(["50%", "75%"], 0.3)},
    'StepDecay("2 epochs", 0.5)': {"schedule": s.StepDecay("2 epochs", 0.5)},
    'Repeat("triangular", 3, decay=0.6)': {"schedule": s.Repeat("triangular", 3, decay=0.6)},
    'Chain(["cosine", "linear"], ["60%"])': {"schedule": s.Chain(["cosine", "linear"], ["60%"])},
}


def draw_gallery():
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    for axes, (title, arguments) in zip(
        figure.subplots(5, 4, sharex=True, sharey=True).flat, GALLERY.items(), strict=True
    ):
        LRScheduleCallback(**arguments).preview(epochs=10, batches_per_epoch=50).plot(axes)
        axes.set(xlabel="", ylabel="", ylim=(0, 1.05))
        axes.set_title(title, fontsize=8.5, family="monospace")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Update, in a run of 10 epochs of 50")
    figure.supylabel("Rate, as a share of the peak")
    figure.savefig(IMAGES / "gallery.png", dpi=100)


def copy_logged_figure(run, tag, name):
    (image,) = EventAccumulator(f"lightning_logs/version_{run}").Reload().Images(tag)
    (IMAGES / name).write_bytes(image.encoded_image_string)


def draw_tutorial():
    """Run the tutorial, which prints its outputs, and keep the figures that its runs log."""
    code = re.findall(r"^```python\n(.*?)^```", (DOCS / "tutorial.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        exec("\n".join(code), {})
        shutil.copy("lightning_logs/version_1/lr_range_test/curve.png", IMAGES / "range-test.png")
        copy_logged_figure(2, "lr_schedule/plan", "plan.png")
        copy_logged_figure(4, "lr_guard/run", "guard.png")


if __name__ == "__main__":
    draw_gallery()
    draw_tutorial()
