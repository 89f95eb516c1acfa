"""The compiled core: requests, Work, waiting, and the engine."""
