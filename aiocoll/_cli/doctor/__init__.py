"""`aiocoll doctor`."""
