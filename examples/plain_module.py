"""One call, with no Lightning code of your own."""

from digits import digits
from torch import nn

from lightning_lrsched import find_lr

if __name__ == "__main__":
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    result = find_lr(model, digits()[0], output_dir="lr_range_test")
    print(f"Suggested rate: {result.suggestion}. The figure is lr_range_test/curve.png.")
