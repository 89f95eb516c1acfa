# Work: what the user holds. Every method is the same whoever finishes the Future behind it.

cdef object make_continuation = None
cdef object is_finalizing = sys.is_finalizing
cdef object copy_context = contextvars.copy_context


def set_continuations(factory):
    """`factory(work, fn)` gives the Future of `work.then(fn)`."""
    global make_continuation
    make_continuation = factory


cpdef Work work_for(Future future):
    cdef Work work = Work.__new__(Work)
    work.future = future
    return work


cpdef inline Future future_of(Work work):
    if work is None or work.future is None:
        raise TypeError("a Work comes from an operation of a ProcessGroup")
    return work.future


@cython.no_gc_clear
cdef class Work:
    """An operation that has started. Await it, or call `wait()`, for its result.

    Awaiting raises the operation's error. It may be done any number of times, from any loop.

    Cancelling the wait for a collective or a send ends the wait, not the transfer. Cancelling the
    last wait for a receive withdraws it, and its message stays queued.
    """

    cdef Future future
    cdef list subscriptions
    cdef object __weakref__

    def __init__(self):
        raise TypeError("a Work comes from an operation of a ProcessGroup")

    @classmethod
    def __class_getitem__(cls, result):
        return types.GenericAlias(cls, result)

    def __del__(self):
        if needs_dropping(self):
            try:
                self.future.drop()
            except Exception:
                if not is_finalizing():  # Then what describes or traces a call may be gone.
                    raise

    @staticmethod
    def all(works):
        """One Work for several, which costs no pass of the loop when they are ready.

        Args:
            works: An iterable of Works, of any groups. It may be empty.

        Returns:
            A Work for the list of their results. It raises the error of the first to fail, at
            once, and the others then go on.

        Raises:
            TypeError: An item is not a Work.
            ValueError: `all` and `any` are nested more than 100 deep.

        Cancelling it is cancelling the wait for each. No receive takes its message unless the
        whole list is returned.
        """
        return work_for((<All>All.__new__(All)).join(tuple(works)))

    @staticmethod
    def any(works):
        """A Work for whichever of several finishes first, well or not.

        Args:
            works: An iterable of one or more Works, of any groups.

        Returns:
            A Work whose result is that Work itself, as in `done = await Work.any(pending)`. A
            receive takes its message only when `done` is waited for in turn.

        Raises:
            TypeError: An item is not a Work.
            ValueError: There is none, or `all` and `any` are nested more than 100 deep.

        Cancelling ends only the wait. Whatever happens, the Works go on untouched.
        """
        cdef Any future = Any.__new__(Any)
        future.ends_early = True
        if not future.join(tuple(works)).parts:
            raise ValueError("Work.any needs at least one Work, or it would never finish")
        return work_for(future)

    def __await__(self):
        return await_future(future_of(self), self)

    def wait(self, timeout=None):
        """Block until the operation has finished. On device arrays, only until its launch.

        Args:
            timeout: Seconds. It ends only this wait: the operation goes on.

        Returns:
            The result. On device arrays, the current stream waits for it.

        Raises:
            OperationTimeout: `timeout` has passed.
            CommunicationError: The operation has failed.
            asyncio.CancelledError: It is a receive that was withdrawn.

        Ctrl-C ends the wait as cancelling an await does.
        """
        return future_of(self).wait(timeout)

    def result(self):
        """Block until the operation has finished, on the device too, and return its result.

        It raises and is cancelled as `wait` is.
        """
        return Future.wait(future_of(self), None)

    def synchronize(self):
        """The same as `result()`, but returns None."""
        Future.wait(future_of(self), None)

    def then(self, fn):
        """Run `fn(result)` once the operation has succeeded.

        Args:
            fn: A plain function, which runs in a thread pool, or a coroutine function, which runs
                on the loop that is running now. A Work that it returns is waited for.

        Returns:
            A Work for the value of `fn`. An error of the operation skips `fn`, and is raised there.

        Raises:
            TypeError: `fn` is not callable.
            RuntimeError: `fn` is a coroutine function, and no loop is running.

        Cancelling a wait leaves the chain running. Its `cancel()` withdraws the receive that it
        begins with, unless a function has the message.
        """
        return work_for(make_continuation(self, fn))

    def is_completed(self):
        """Return whether it has finished, well or not, and let go of its arrays. Never blocks."""
        return future_of(self).poll()

    def is_sync(self):
        """Return whether the call itself waited for the operation."""
        return future_of(self).is_sync()

    def exception(self):
        """Return the error that a wait would raise now, or None. Never blocks."""
        return self.future.evaluate() if future_of(self).poll() else None

    def cancel(self, msg=None):
        """Withdraw a receive that no wait has returned yet. Its message stays queued.

        Args:
            msg: Ignored. asyncio passes it.

        Returns:
            Whether a receive was withdrawn. Waiting for it then raises `CancelledError`.
        """
        return future_of(self).cancel()

    @property
    def source(self):
        """The rank that a finished receive's message came from; otherwise None."""
        return future_of(self).source()

    @property
    def tag(self):
        """The tag of a finished receive's message; otherwise None."""
        return future_of(self).tag()

    def __bool__(self):
        raise TypeError("a Work is not a truth value: await it, or call wait(), for its result")

    def __eq__(self, other):
        if type(other) is not Work and could_be_result(other, self):
            raise TypeError(
                f"a Work cannot be compared with {type(other).__name__}: await it, or call wait(), "
                "for its result"
            )
        return True if self is other else NotImplemented

    def __hash__(self):
        return <uintptr_t><void *>self >> 4

    def __array__(self, dtype=None, copy=None):
        raise TypeError("a Work is not an array: await it, or call wait(), for its result")

    def __repr__(self):
        cdef Future future = future_of(self)
        state = "failed" if future.has_failed() else "finished" if future.is_over() else "pending"
        return f"<Work {future.describe()}, {state}>"

    # What asyncio.wait needs of a future. A receive also passes for one outright, so that
    # wait_for and gather cancel the receive itself, not a task that may never have started. So
    # does a finished operation, for which a task would only cost time.

    def done(self):
        """The same as `is_completed()`."""
        return future_of(self).poll()

    def cancelled(self):
        """Return whether waiting raises `CancelledError`, as for a receive that was withdrawn."""
        return future_of(self).cancelled()

    def add_done_callback(self, callback, *, context=None):
        """Have the running loop call `callback(work)` when the operation has finished.

        Args:
            callback: It takes this Work.
            context: The `contextvars.Context` to call it in; by default, a copy of the current.

        This counts as a wait: a receive takes its message as soon as that arrives.
        """
        future_of(self).demand()
        subscribe(self, callback, copy_context() if context is None else context)

    def remove_done_callback(self, callback):
        """Undo `add_done_callback(callback)`, and return how many callbacks that removed."""
        return unsubscribe(self, callback)

    def get_loop(self):
        """Return the current event loop. A Work belongs to none."""
        loop = running_loop()
        return asyncio.get_event_loop() if loop is None else loop

    @property
    def _asyncio_future_blocking(self):
        cdef Future future = future_of(self)
        passes = future.is_receive() or (type(future) is Operation and future.is_over())
        return False if passes and running_loop() is not None else None

    @property
    def _cancel_message(self):
        return None

    def _make_cancelled_error(self):
        return asyncio.CancelledError()


cdef bint could_be_result(other, Work work) except -1:
    """Whether comparing the two shows a missing wait. Any other value may be a sentinel."""
    kind = type(other)
    if isinstance(other, (int, float, complex, list)) or hasattr(kind, "__array__"):
        return True
    if type(work.future) is not Operation or not isinstance(other, (str, bytes, tuple, dict, set)):
        return False
    cdef Op *op = (<Operation>work.future).op
    return TRAITS[op.op_type].data == OBJECTS and op.kind != OP_SEND


cdef bint needs_dropping(Work work) noexcept:
    if type(work.future) is not Operation:
        return work.future is not None
    return (<Operation>work.future).submitted and not (<Operation>work.future).is_spent()


guard_finalizer(Work, <void *>needs_dropping)
