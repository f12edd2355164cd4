"""Read and write an optimizer's param groups and base rates. This package knows torch, but not Lightning."""
