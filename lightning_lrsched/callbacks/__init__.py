"""The callbacks: their arguments, and hooks that hand the Trainer's events on."""
