"""Save live objects and restore them in place. This package imports torch, but not Lightning."""
