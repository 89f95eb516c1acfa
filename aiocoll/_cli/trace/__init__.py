"""`aiocoll trace`."""
