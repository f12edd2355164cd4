"""From the counts of a run's clocks to the values in an optimizer. It knows torch, and no Trainer."""
