"""`aiocoll status`."""
