"""What all callbacks need from Lightning: their life cycle, the run's length and counts, ranks and strategies."""
