"""A rank's recent operations, in a memory file that `aiocoll status` reads from outside.

The file has three parts: the engine's ring of records, a description of the rank, and a slot for
each open group. The last two are JSON, padded with spaces.
"""

import contextlib
import json
import logging
import os
import sys
from typing import Any

from aiocoll._core.native import RECORD_BYTES
from aiocoll._os import memory_files

FORMAT_VERSION = 2
FILE_NAME = "aiocoll-history"
RING_RECORDS = 1024
RING_BYTES = RING_RECORDS * RECORD_BYTES
RANK_BYTES = 4096
SLOT_BYTES = 256
_LONGEST_TEXT = 120
_logger = logging.getLogger("aiocoll")


class History:
    def __init__(
        self, world_id: str, rank: int, size: int, *, one_host: bool, **links: Any
    ) -> None:
        self.descriptor = -1  # If there is no room for the file, the job does without it.
        self._slots: dict[int, int] = {}
        self._free_slots: list[int] = []
        try:
            self.descriptor = memory_files.create(FILE_NAME)
            os.fchmod(self.descriptor, 0o600)
            os.posix_fallocate(self.descriptor, 0, RING_BYTES + RANK_BYTES)
        except OSError as error:
            self.close()
            _logger.info("`aiocoll status` will not see rank %d: %s", rank, error)
        description = {
            "format_version": FORMAT_VERSION,
            "world": world_id,
            "rank": rank,
            "size": size,
            "pid": os.getpid(),
            "program": os.path.basename(sys.argv[0] if sys.argv else "")[:_LONGEST_TEXT],
            "one_host": one_host,  # Then a rank that cannot be found is gone.
            **links,
        }
        self._write(RING_BYTES, RANK_BYTES, description)

    def _write(self, offset: int, length: int, value: Any) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self.descriptor, json.dumps(value).encode().ljust(length), offset)

    def _write_slot(self, slot: int, value: Any) -> None:
        self._write(RING_BYTES + RANK_BYTES + slot * SLOT_BYTES, SLOT_BYTES, value)

    def add_group(self, context: int, label: str, rank: int, size: int) -> None:
        """Or describe it anew."""
        if (slot := self._slots.get(context)) is None:
            slot = self._free_slots.pop() if self._free_slots else len(self._slots)
            self._slots[context] = slot
        group = {"context": context, "label": label[-_LONGEST_TEXT:], "rank": rank, "size": size}
        self._write_slot(slot, group)

    def remove_group(self, context: int) -> None:
        self._free_slots.append(self._slots.pop(context))
        self._write_slot(self._free_slots[-1], None)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
