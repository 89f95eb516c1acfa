"""Makes NCCL take each process for a host of its own."""

import os

os.environ["NCCL_HOSTID"] = f"aiocoll-{os.getpid()}"
