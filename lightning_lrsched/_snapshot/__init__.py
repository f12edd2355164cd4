"""Save live objects and restore them in place. This package knows torch, but not Lightning."""
