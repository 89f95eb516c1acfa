from collections.abc import Sequence

def memory_bytes(count: int, frame_bytes: int) -> int: ...

class RingLink:
    def __init__(
        self,
        memory: int,
        frame_bytes: int,
        neighbours: Sequence[tuple[int, int, int]],
        own_index: int,
        world_size: int,
    ) -> None: ...
    @property
    def frame_bytes(self) -> int: ...
    @property
    def capsule(self) -> object: ...
    def close(self) -> None: ...
