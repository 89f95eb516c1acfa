from aiocoll.testing.conformance import *  # noqa: F403
