"""What no training or evaluation run needs. Each is run as `python -m tools.NAME`."""
