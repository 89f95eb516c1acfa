"""Testing programs that use aiocoll."""
