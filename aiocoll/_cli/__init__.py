"""The `aiocoll` command and the one-host launcher behind it."""
