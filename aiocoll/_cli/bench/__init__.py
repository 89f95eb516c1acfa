"""`aiocoll bench`."""
