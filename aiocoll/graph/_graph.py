"""Graph: steps, written in order, that run as early as their data allows."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from aiocoll import ANY, Work
from aiocoll.graph._dot import to_dot
from aiocoll.graph._exchange import Exchange
from aiocoll.graph._operations import MatchNames, op_type_of, parse_operation
from aiocoll.graph._plan import Plan
from aiocoll.graph._run import Run, Runner, excuse, new_pool, pool_of_loop
from aiocoll.graph._steps import (
    Kind,
    Site,
    Step,
    kind_of,
    name_of,
    parse_count,
    parse_label,
    parse_names,
    parse_priority,
)


def _callers_site() -> Site:
    caller = sys._getframe(2)
    return Site(caller.f_code, caller.f_lasti)


def count_cores() -> int:
    return len(os.sched_getaffinity(0))


class Graph:
    """Steps that give the result of running in the order written, and overlap where they can.

    Ranks must add a group's collectives in the same order, over all their graphs. A graph with a
    `name` matches the graph of that name on the other ranks, whatever else they have built. The
    name also labels drawings and traces.
    """

    __module__ = "aiocoll.graph"

    def __init__(self, name: str | None = None) -> None:
        parse_label(name, "")
        self._steps: list[Step] = []
        self._plan: Plan | None = None
        self._runner = Runner(name)
        self._match_names = MatchNames(name)
        self._executors = 0
        self._own_pools: list[ThreadPoolExecutor] = []
        self._runs_by_pool: dict[ThreadPoolExecutor, int] = {}

    def __repr__(self) -> str:
        name = "" if self._runner.graph_name is None else f" {self._runner.graph_name!r}"
        return f"<Graph{name} of {len(self._steps)} steps>"

    def add(
        self,
        function: Callable[..., Any],
        reads: str | Iterable[str] = (),
        writes: str | Iterable[str] = (),
        updates: str | Iterable[str] = (),
        *,
        name: str | None = None,
        priority: float = 0,
        fresh: bool = False,
    ) -> None:
        """Add the step `writes = function(*reads, *updates)`.

        Args:
            function: A plain function, which runs in a thread, or a coroutine function, which runs
                on the loop. For several `writes`, it returns a tuple.
            reads: The names of the values that it only reads.
            writes: Names for its results.
            updates: The names of the values that it changes in place.
            name: For errors, drawings and traces. By default, the function's.
            priority: Among ready steps, the highest goes first.
            fresh: No result is a view of an argument, so other steps need not wait to find out.

        Raises:
            TypeError, ValueError: A bad argument. The graph is left as it was.
        """
        if not callable(function):
            raise TypeError(f"a step needs a function, not {function!r}")
        step = Step(
            kind_of(function),
            parse_label(name, name_of(function)),
            _callers_site(),
            function,
            parse_names(reads, "reads"),
            parse_names(updates, "updates"),
            parse_names(writes, "writes"),
            parse_priority(priority),
            bool(fresh),
        )
        if len(set(step.writes)) < len(step.writes):
            raise ValueError(f"writes has a name twice: {list(step.writes)}")
        self._append(step)

    def collective(
        self,
        operation: Callable[..., "Work[Any]"],
        *arguments: Any,
        writes: str | Iterable[str] = (),
        name: str | None = None,
        priority: float = 0,
        **options: Any,
    ) -> None:
        """Add a collective, a send or a receive.

        Args:
            operation: A group's method, such as `world.all_reduce`.
            arguments, options: The method's own, with names in place of its data. A group's
                `barrier` takes names as `Graph.barrier` does.
            writes: A name for its result.
            name: For errors, drawings and traces. A collective also matches its peers' by it.
            priority: Among ready steps, the highest goes first.

        Raises:
            TypeError, ValueError: A bad argument. The graph is left as it was.
        """
        is_barrier = op_type_of(operation) == "barrier"
        parsed = parse_operation(operation, () if is_barrier else arguments, options)
        reads, updates = tuple(parsed.reads.values()), tuple(parsed.updates.values())
        results = parse_names(writes, "writes")
        if len(results) > 1:
            raise ValueError(f"{parsed.op_type.name} has one result, but writes is {list(results)}")
        if parsed.has_only_a_result and not results:
            raise TypeError(f"the result of {parsed.op_type.name} needs a name; pass writes=")
        step = Step(
            Kind.COMMUNICATION,
            parse_label(name, " ".join([parsed.op_type.name, *(reads + updates or results)])),
            _callers_site(),
            parsed,
            reads,
            updates,
            results,
            parse_priority(priority),
            fresh=parsed.allocates,
        )
        if is_barrier:
            step.fences, step.fences_all = parse_names(arguments, "barrier"), not arguments
        elif parsed.receives:  # One from ANY could take the message of any other with its tag.
            key = (parsed.group, parsed.tag)
            step.fences, step.follows = ((key,), ()) if parsed.source is ANY else ((), (key,))
        if parsed.is_collective:
            parsed.match_name = self._match_names.next(parsed.group, name)
        self._append(step)

    def barrier(self, *names: str) -> None:
        """Later steps that use one of the `names` follow earlier steps that use any of them.

        With no names, that holds for all steps. It involves no other rank.

        Raises:
            TypeError: A name is not a string.
        """
        fences = parse_names(names, "barrier")
        label = " ".join(["barrier", *fences])
        self._append(
            Step(Kind.BARRIER, label, _callers_site(), fences=fences, fences_all=not fences)
        )

    def _append(self, step: Step) -> None:
        self._steps.append(step)
        self._plan = None

    def _planned(self) -> Plan:
        if self._plan is None:
            self._plan = Plan(self._steps)
        return self._plan

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language. Dashed edges are for order alone."""
        return to_dot(self._planned(), self._runner.graph_name)

    async def run(
        self,
        inputs: Mapping[str, Any] | None = None,
        fetch: str | Iterable[str] = (),
        *,
        workers: int | None = None,
    ) -> list[Any]:
        """Run every step once.

        Args:
            inputs: The values that steps use before any has written them, by name.
            fetch: The names to return.
            workers: How many plain functions may run at once. By default one for each core, and at
                least 2.

        Returns:
            A list of the last values of `fetch`.

        Raises:
            TypeError, ValueError: A bad argument or an unknown name. No step has run.
            Exception: That of the first step to fail, with a note that names the step.

        When a step fails or this is cancelled, running steps finish and the rest are skipped.
        Peers that needed a skipped step get an error.
        """
        if not self._own_pools:
            return await run_plan(
                self._planned(), self._runner, pool_of_loop(), inputs, fetch, workers
            )
        self._hold(pool := self._own_pools[-1])
        try:
            return await run_plan(self._planned(), self._runner, pool, inputs, fetch, workers)
        finally:
            self._release(pool)

    async def __aenter__(self) -> Self:
        """Give the graph threads of its own, which end with the block."""
        self._own_pools.append(new_pool())
        self._hold(self._own_pools[-1])
        return self

    async def __aexit__(self, *_: object) -> None:
        self._release(self._own_pools.pop())

    def _hold(self, pool: ThreadPoolExecutor) -> None:
        self._runs_by_pool[pool] = self._runs_by_pool.get(pool, 0) + 1

    def _release(self, pool: ThreadPoolExecutor) -> None:
        self._runs_by_pool[pool] -= 1
        if not self._runs_by_pool[pool]:
            del self._runs_by_pool[pool]
            pool.shutdown()  # Its threads are idle, so this is quick.


async def run_plan(
    plan: Plan,
    runner: Runner,
    pool: ThreadPoolExecutor,
    inputs: Mapping[str, Any] | None,
    fetch: str | Iterable[str],
    workers: int | None,
) -> list[Any]:
    exchange = Exchange(plan, runner.next_run_name(), runner.replica)
    try:
        if not isinstance(inputs, Mapping | None):
            raise TypeError(
                f"inputs must be a dict of names and values, not {type(inputs).__name__}"
            )
        given, names = dict(inputs or {}), parse_names(fetch, "fetch")
        threads = max(2, count_cores()) if workers is None else parse_count(workers, "workers")
        plan.check_inputs(given)
        plan.check_fetch(names, given)
    except (TypeError, ValueError) as error:  # A refused run still counts, as its peers' runs do.
        known = inputs if isinstance(inputs, Mapping) else {}
        values: list[Any] = [None] * len(plan.slot_names)
        for name, slot in plan.input_slots.items():
            values[slot] = known.get(name)
        for index in plan.communications:
            exchange.settle(index, values, error, excuse(error))
        raise
    return await Run(plan, runner, pool, threads, exchange).execute(given, names)
