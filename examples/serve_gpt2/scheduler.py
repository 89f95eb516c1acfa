"""Rank 0 puts the running requests into one batch for each step, and every rank runs that step.

Requests join and leave between steps. A client's handler only reads a queue, so nothing that
happens to it can put the ranks out of step.

Each step names the version of the weights that new requests get, so all ranks change over at the
same point. A request keeps its version to the end.
"""

import asyncio
import collections
import itertools
from dataclasses import dataclass, field

MAX_RUNNING = 8
MAX_WAITING = 256
PROMPT_TOKENS_A_STEP = 64  # A long prompt takes several steps, and the other streams flow on.


class Unavailable(Exception):
    """The server cannot answer, through no fault of the request."""


@dataclass
class Request:
    unread: list[int]  # Tokens that the model has yet to see.
    tokens_left: int
    temperature: float
    seed: int
    output: asyncio.Queue = field(default_factory=asyncio.Queue)
    version: str | None = None  # Of the weights, once it has started.


@dataclass
class Step:
    version: str  # Of the weights for the requests that start.
    start: dict = field(default_factory=dict)  # The arguments of new_sequence, by request number.
    feed: dict = field(default_factory=dict)  # Tokens, by request number.
    choose: list = field(default_factory=list)  # The requests that then get a token.
    keep: list = field(default_factory=list)  # All other caches are freed.


class Shard:
    """One rank's part of the model and of the caches."""

    def __init__(self, model):
        self.group, self.model, self.sequences = model.group, model, {}
        self.staged = collections.deque()  # Newer models, which no step has named yet.

    async def run(self, step):
        """The tokens that the step chooses, by request number."""
        while self.model.version != step.version:
            self.model = self.staged.popleft()  # The old one is freed with its last sequence.
        self.sequences = {n: s for n, s in self.sequences.items() if n in step.keep}
        self.sequences |= {n: self.model.new_sequence(*a) for n, a in step.start.items()}
        batches, chosen = {}, {}
        for number in step.feed:
            batches.setdefault(self.sequences[number].model, []).append(number)
        for model, numbers in batches.items():
            features = await model.feed([(self.sequences[n], step.feed[n]) for n in numbers])
            if ready := [n for n in numbers if n in step.choose]:
                rows = [numbers.index(n) for n in ready]
                tokens = await model.choose([self.sequences[n] for n in ready], features[rows])
                chosen.update(zip(ready, tokens, strict=True))
        return chosen


async def follow(shard):
    """The other ranks run rank 0's steps. Unlike a collective, a receive may wait for ever."""
    async for message in shard.group.messages(src=0):
        await shard.run(message.data)


class Scheduler:
    def __init__(self, shard):
        self.shard, self.group, self.version = shard, shard.group, shard.model.version
        self.requests = {}  # In order of arrival. The first few run.
        self.failure = None
        self.numbers, self.has_work = itertools.count(), asyncio.Event()

    def switch_to(self, version):
        """Every rank must have staged it."""
        self.version = version
        self.has_work.set()  # Even an empty step frees the old weights.

    async def generate(self, prompt, max_tokens, temperature, seed):
        """Yields each token, with the version that chose it. Closing it withdraws the request."""
        if self.failure:
            raise Unavailable(self.failure)
        if len(self.requests) >= MAX_RUNNING + MAX_WAITING:
            raise Unavailable("too many requests are waiting")
        number, request = next(self.numbers), Request(prompt, max_tokens, temperature, seed)
        self.requests[number] = request
        self.has_work.set()
        try:
            while (token := await request.output.get()) is not None:
                if isinstance(token, Unavailable):
                    raise token
                yield token, request.version
        finally:
            self.requests.pop(number, None)

    async def run(self):
        """Until it is cancelled or a rank fails. Either way, every open request gets an error."""
        # Nothing is ever sent to rank 0: these fail when their rank does, even while all are idle.
        watchers = [self.group.recv_object(src=rank) for rank in range(1, self.group.size)]
        tasks = list(map(asyncio.ensure_future, [self._run_steps(), *watchers]))
        reason = "the server is stopping"
        try:
            await asyncio.gather(*tasks)
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise
        finally:
            self.failure = reason
            for task in tasks:
                task.cancel()
            for request in self.requests.values():
                request.output.put_nowait(Unavailable(reason))

    async def _run_steps(self):
        while True:
            is_current = self.shard.model.version == self.version
            if is_current and not self.requests and not self.shard.sequences:
                self.has_work.clear()
                await self.has_work.wait()
            step = self._plan()
            for rank in range(1, self.group.size):
                await self.group.send_object(step, rank)
            for number, token in (await self.shard.run(step)).items():
                self._deliver(number, token)
            await asyncio.sleep(0)  # The handlers write before the next step begins.

    def _plan(self):
        step, budget = Step(self.version), PROMPT_TOKENS_A_STEP
        for number, request in itertools.islice(self.requests.items(), MAX_RUNNING):
            step.keep.append(number)
            if request.version is None:
                request.version, capacity = self.version, len(request.unread) + request.tokens_left
                step.start[number] = (capacity, request.temperature, request.seed)
            count = min(len(request.unread), 1 + budget)
            budget -= count - 1
            step.feed[number], request.unread = request.unread[:count], request.unread[count:]
            if not request.unread:
                step.choose.append(number)
        return step

    def _deliver(self, number, token):
        if (request := self.requests.get(number)) is None:
            return  # Its client left during the step.
        request.output.put_nowait(token)
        request.unread, request.tokens_left = [token], request.tokens_left - 1
        if token == self.shard.model.end_of_text or not request.tokens_left:
            request.output.put_nowait(None)
            del self.requests[number]
