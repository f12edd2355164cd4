"""A checkpoint of live objects, which is put back in place. It knows torch, and no Trainer."""
