"""The callback that moves rate, momentum and weight decay."""
