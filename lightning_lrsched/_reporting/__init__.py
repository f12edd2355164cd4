"""The console, the loggers and the figures."""
