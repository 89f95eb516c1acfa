"""AsyncExecutor: replicas of one graph that train on shared arrays without locks (Hogwild)."""

import asyncio
from collections.abc import AsyncIterable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Self

from aiocoll.graph._exchange import refuse
from aiocoll.graph._graph import Graph, count_cores, run_plan
from aiocoll.graph._reader import on_demand
from aiocoll.graph._run import Runner, excuse, new_pool
from aiocoll.graph._steps import add_note, parse_count, parse_names

Batch = Mapping[str, Any]


class EndOfData(Exception):
    """The reader has no more batches, and every replica has finished its last."""

    __module__ = "aiocoll.graph"


class _BadFetch(Exception):
    """The fault of one call, and of no replica."""


class AsyncExecutor:
    """Runs `graph` once for each batch of `reader`, on whichever of its replicas is free.

    Replica 0 advances only in `run`. The others start with the first call, and go on by themselves.

    Args:
        reader: An iterable or async iterable of dicts. Each goes to exactly one replica, and with
            `shared` makes the inputs of one run.
        shared: Arrays by name. Steps change them through `updates`; `writes` is refused.
        replicas: How many.
        iterations_per_run: The batches that replica 0 takes in each `run`.
        workers: Threads for each replica. By default they share out the cores.
    """

    __module__ = "aiocoll.graph"

    def __init__(
        self,
        graph: Graph,
        reader: Iterable[Batch] | AsyncIterable[Batch],
        *,
        shared: Mapping[str, Any],
        replicas: int,
        iterations_per_run: int = 1,
        workers: int | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be a Graph, not {type(graph).__name__}")
        if not isinstance(shared, Mapping):
            raise TypeError(
                f"shared must be a dict of names and arrays, not {type(shared).__name__}"
            )
        count = parse_count(replicas, "replicas")
        self._iterations = parse_count(iterations_per_run, "iterations_per_run")
        share_of_cores = max(1, count_cores() // count)
        self._workers = share_of_cores if workers is None else parse_count(workers, "workers")
        self._plan, self._shared = graph._planned(), dict(shared)
        for step in self._plan.steps:
            if lost := [name for name in step.writes if name in shared]:
                raise ValueError(
                    f"{step} writes {lost[0]!r}, which no other replica would see; "
                    "change a shared array in place, with updates="
                )
        self._reader = on_demand(reader)

        graph._executors += 1
        prefix, name = f"executor {graph._executors}, replica", graph._runner.graph_name
        self._runners = [Runner(name, number, f"{prefix} {number}, ") for number in range(count)]
        operations = (self._plan.steps[index].action for index in self._plan.communications)
        self._collectives = [operation for operation in operations if operation.is_collective]
        # With collectives, a replica must run as often as its namesakes on the other ranks do.
        # They then take batches in turn.
        self._turns = [asyncio.Event() for _ in range(count)]
        for turn in self._turns[: 1 if self._collectives else count]:
            turn.set()

        self._pool = new_pool()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._reading: dict[asyncio.Task[Any], Runner] = {}  # Those that wait for a batch.
        self._first_replica: asyncio.Task[list[Any] | None] | None = None
        self._unused_batch: dict[str, Any] | None = None
        self._error: BaseException | None = None
        self._has_started = self._is_in_run = self._has_raised = False
        self._is_closed = self._has_told_peers = False

    async def run(self, fetch: str | Iterable[str] = ()) -> list[Any]:
        """Advance replica 0 by `iterations_per_run` batches, and return its last values of `fetch`.

        Raises:
            EndOfData: The reader has no more batches, and all replicas have finished.
            Exception: That of a replica or of the reader, once all replicas have stopped.
            ValueError: `fetch` has an unknown name. No batch is lost.
            RuntimeError: The executor is closed, or another call has not returned.

        Cancelling it lets replica 0 finish the batch that it has.
        """
        names = parse_names(fetch, "fetch")
        if self._is_closed:
            raise RuntimeError("this executor is closed")
        if self._is_in_run:
            raise RuntimeError("another call of run() has not returned; there is one replica 0")
        self._is_in_run = True
        try:
            return await self._advance(names)
        except asyncio.CancelledError:
            if self._first_replica in self._reading:
                self._first_replica.cancel()
            raise
        except _BadFetch as refusal:
            raise ValueError(*refusal.args) from None
        finally:
            self._is_in_run = False

    async def _advance(self, fetch: Sequence[str]) -> list[Any]:
        if self._first_replica is not None and not self._first_replica.done():
            await asyncio.wait([self._first_replica])  # That of a cancelled call.
        values: list[Any] | None = None
        for _ in range(self._iterations):
            if self._error is not None:
                break
            task = self._first_replica = self._spawn(self._iterate(self._runners[0], fetch))
            await asyncio.wait([task])
            if self._is_closed and self._error is None:
                raise RuntimeError("this executor was closed during run()")
            if (values := None if task.cancelled() else task.result()) is None:
                break
        if values is not None and self._error is None:
            return values
        if self._tasks:
            await asyncio.wait(self._tasks)
        self._tell_peers("its executor reached the end of its data")
        self._pool.shutdown()
        if self._error is not None:
            self._has_raised = True
            raise self._error
        raise EndOfData("the reader has no more batches")

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _keep_iterating(self, runner: Runner) -> None:
        while await self._iterate(runner, ()) is not None:
            await asyncio.sleep(0)  # Neither the reader nor the run need have suspended.

    async def _iterate(self, runner: Runner, fetch: Sequence[str]) -> list[Any] | None:
        """None if this replica is to stop."""
        try:
            if (inputs := await self._next_inputs(runner)) is None:
                return None
            try:
                self._plan.check_fetch(fetch, inputs)
            except ValueError as error:
                self._unused_batch = inputs
                raise _BadFetch(*error.args) from None
            self._pass_turn(runner)
            if not self._has_started:
                self._plan.check_inputs(inputs)
                self._has_started = True
                for other in self._runners[1:]:
                    self._spawn(self._keep_iterating(other))
            return await run_plan(self._plan, runner, self._pool, inputs, fetch, self._workers)
        except (asyncio.CancelledError, GeneratorExit, _BadFetch):
            raise
        except BaseException as error:
            if self._error is None:
                add_note(error, f"in replica {runner.replica} of the executor")
                self._error = error
                self._abandon(f"replica {runner.replica} raised {excuse(error)}")
            return None

    async def _next_inputs(self, runner: Runner) -> dict[str, Any] | None:
        if runner.replica == 0 and self._unused_batch is not None:
            inputs, self._unused_batch = self._unused_batch, None
            return inputs
        if self._has_told_peers or (self._is_closed and not self._is_behind(runner)):
            return None
        task = asyncio.current_task()
        assert task is not None
        self._reading[task] = runner
        try:
            await self._turns[runner.replica or 0].wait()
            batch = await anext(self._reader)
        except StopAsyncIteration:
            for turn in self._turns:
                turn.set()
            return None
        finally:
            del self._reading[task]
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"a batch must be a dict of names and values, not {type(batch).__name__}"
            )
        if both := [name for name in batch if name in self._shared]:
            raise ValueError(f"{both[0]!r} is in a batch, and in shared too")
        return {**batch, **self._shared}

    def _pass_turn(self, runner: Runner) -> None:
        if self._collectives:
            number = runner.replica or 0
            self._turns[number].clear()
            self._turns[(number + 1) % len(self._turns)].set()

    def _is_behind(self, runner: Runner) -> bool:
        return bool(self._collectives) and runner.runs < self._runners[0].runs

    def _abandon(self, reason: str) -> None:
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel(reason)
        self._tell_peers(reason)

    def _tell_peers(self, reason: str) -> None:
        """Refuses each replica's next run, which a peer may have begun."""
        if not self._has_told_peers:
            self._has_told_peers = True
            for runner in self._runners:
                run_name = runner.next_run_name()
                for operation in self._collectives:
                    refuse(operation, run_name, reason)

    async def aclose(self) -> None:
        """Let each replica finish its batch, and end every thread, the reader's too.

        It raises a replica's error that `run` has not raised. Cancelling it skips the steps that
        have not begun.
        """
        await self._close(None)

    async def _close(self, error: BaseException | None) -> None:
        self._is_closed = True
        if error is None:
            for task, runner in self._reading.items():
                if not self._is_behind(runner):
                    task.cancel()
        elif not self._has_told_peers:
            self._abandon(f"its executor was left, on {excuse(error)}")
        cancellation = None
        while self._tasks:
            try:
                await asyncio.wait(self._tasks)
            except asyncio.CancelledError as caught:
                cancellation = caught
                self._abandon("closing its executor was cancelled")
        self._tell_peers("its executor was closed")
        self._pool.shutdown()
        await self._reader.aclose()
        if cancellation is not None:
            raise cancellation
        if self._error is not None and not self._has_raised:
            self._has_raised = True
            if error is None:
                raise self._error
            add_note(error, f"Before that, a replica had raised {excuse(self._error)}")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _where: object) -> None:
        await self._close(error)
