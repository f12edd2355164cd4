"""The callback that sweeps the rate, restores everything and suggests a rate."""
