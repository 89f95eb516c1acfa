# The rest of a group's public operations: collectives on objects, and messages.

cdef int BROADCAST_OBJECT = CODES["broadcast_object"]
cdef int ALL_GATHER_OBJECT = CODES["all_gather_object"]
cdef int GATHER_OBJECT = CODES["gather_object"]
cdef int SCATTER_OBJECT = CODES["scatter_object"]
cdef int ALL_TO_ALL_OBJECT = CODES["all_to_all_object"]
cdef int ALL_REDUCE_OBJECT = CODES["all_reduce_object"]
cdef int REDUCE_OBJECT = CODES["reduce_object"]
cdef int SEND = CODES["send"]
cdef int RECV = CODES["recv"]
cdef int SENDRECV = CODES["sendrecv"]
cdef int SEND_OBJECT = CODES["send_object"]
cdef int RECV_OBJECT = CODES["recv_object"]
cdef int PROBE = CODES["probe"]


@cython.no_gc_clear
cdef class Operations(Collectives):
    def broadcast_object(self, obj, src, *, sync_op=None, use_calc_stream=False, name=None,
                         timeout=None, stream=None):
        """Give every rank the object of one.

        Args:
            obj: On `src`, any object. Leave arrays inside it unchanged until this finishes.
            src: The rank that has it. The others may pass None.

        Returns:
            A Work for `obj` on `src`, and for a copy elsewhere.

        Raises:
            Exception: A bad argument, or whatever pickling raises. The other ranks get a
                `MismatchError`. What unpickling raises is the error of this rank's Work.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(BROADCAST_OBJECT, obj, None, None, src, sync_op, use_calc_stream,
                               name, timeout, stream)

    def all_gather_object(self, obj, *, sync_op=None, use_calc_stream=False, name=None,
                          timeout=None, stream=None):
        """Give every rank every rank's object.

        Args:
            obj: Any object. Leave arrays inside it unchanged until this finishes.

        Returns:
            A Work for a list of copies, in rank order.

        Raises:
            Exception: A bad argument, or whatever pickling raises. The other ranks get a
                `MismatchError`. What unpickling raises is the error of this rank's Work.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(ALL_GATHER_OBJECT, obj, None, None, None, sync_op, use_calc_stream,
                               name, timeout, stream)

    def gather_object(self, obj, dst, *, sync_op=None, use_calc_stream=False, name=None,
                      timeout=None, stream=None):
        """Give one rank every rank's object.

        Args:
            obj: Any object. Leave arrays inside it unchanged until this finishes.
            dst: The rank that gets them.

        Returns:
            A Work for a list of copies on `dst`, and for None elsewhere.

        Raises:
            Exception: A bad argument, or whatever pickling raises. The other ranks get a
                `MismatchError`. What unpickling raises is the error of this rank's Work.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(GATHER_OBJECT, obj, None, None, dst, sync_op, use_calc_stream, name,
                               timeout, stream)

    def scatter_object(self, objs, src, *, sync_op=None, use_calc_stream=False, name=None,
                       timeout=None, stream=None):
        """Give each rank its item of one rank's list.

        Args:
            objs: On `src`, an object for each rank. Other ranks may pass None.
            src: The rank that has `objs`.

        Returns:
            A Work for a copy of this rank's item.

        Raises:
            Exception: A bad argument, or whatever pickling raises. The other ranks get a
                `MismatchError`. What unpickling raises is the error of this rank's Work.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(SCATTER_OBJECT, objs, None, None, src, sync_op, use_calc_stream,
                               name, timeout, stream)

    def all_to_all_object(self, objs, *, sync_op=None, use_calc_stream=False, name=None,
                          timeout=None, stream=None):
        """Send `objs[j]` to rank `j`.

        Args:
            objs: An object for each rank. Leave arrays inside them unchanged until this finishes.

        Returns:
            A Work for a list of copies of what each rank had for this one.

        Raises:
            Exception: A bad argument, or whatever pickling raises. The other ranks get a
                `MismatchError`. What unpickling raises is the error of this rank's Work.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(ALL_TO_ALL_OBJECT, objs, None, None, None, sync_op, use_calc_stream,
                               name, timeout, stream)

    def all_reduce_object(self, obj, fn, *, sync_op=None, use_calc_stream=False, name=None,
                          timeout=None, stream=None):
        """Fold a function over the ranks' objects, in rank order.

        Args:
            obj: Any object. Leave arrays inside it unchanged until this finishes.
            fn: A function of two objects, the same on all ranks, that gives their combination.
                It must be associative, and need not commute. It gets copies, and any thread may
                call it.

        Returns:
            A Work for the result.

        Raises:
            Exception: A bad argument, or whatever pickling raises. The other ranks get a
                `MismatchError`. What `fn` raises is the error of every rank's Work.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(ALL_REDUCE_OBJECT, obj, None, fn, None, sync_op, use_calc_stream,
                               name, timeout, stream)

    def reduce_object(self, obj, dst, fn, *, sync_op=None, use_calc_stream=False, name=None,
                      timeout=None, stream=None):
        """Fold a function over the ranks' objects, in rank order, onto one rank.

        Args:
            obj: Any object. Leave arrays inside it unchanged until this finishes.
            dst: The rank that gets the result.
            fn: A function of two objects, the same on all ranks, that gives their combination.
                It must be associative, and need not commute. It gets copies, and any thread may
                call it.

        Returns:
            A Work for the result on `dst`, and for None elsewhere.

        Raises:
            Exception: A bad argument, or whatever pickling raises. The other ranks get a
                `MismatchError`. What `fn` raises is the error of every rank's Work.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(REDUCE_OBJECT, obj, None, fn, dst, sync_op, use_calc_stream, name,
                               timeout, stream)

    def send(self, x, dst, tag=0, *, sync_op=None, use_calc_stream=False, timeout=None,
             stream=None):
        """Send an array, or a tree of them. A large one waits for its receive.

        Args:
            x: The array or tree. Leave it unchanged until this finishes.
            dst: The receiver, which may be this rank; or None to do nothing.
            tag: From 0 to 2**62 - 1. Only a receive with the same tag takes the message.

        Returns:
            A Work for None, which finishes when `x` may be changed again.

        Raises:
            TypeError, ValueError: A bad argument. Nothing is sent or received.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.message(OP_SEND, SEND, x, dst, tag, sync_op, use_calc_stream, timeout, stream)

    def recv(self, out, src=ANY, tag=0, *, sync_op=None, use_calc_stream=False, timeout=None,
             stream=None):
        """Fill `out` from the next message with this source and tag.

        Args:
            out: An array of the message's dtype and number of elements, a tree like the one that
                was sent, or None for a new NumPy array of the message's shape and dtype.
            src: The sender, `aiocoll.ANY` for whichever is first, or None to do nothing.
            tag: That of the send, or `aiocoll.ANY`.

        Returns:
            A Work for `out`, or for the new array. Its `source` and `tag` are the message's.

        Raises:
            TypeError, ValueError: A bad argument. Nothing is sent or received.

        Cancelling withdraws the receive, and its message stays queued. `ProcessGroup` lists the
        keywords and the Work's errors.
        """
        return self.message(OP_RECEIVE, RECV, out, src, tag, sync_op, use_calc_stream, timeout,
                            stream)

    def sendrecv(self, x, dst, out, src, tag=0, *, sync_op=None, use_calc_stream=False,
                 timeout=None, stream=None):
        """Send one array while receiving another. The two may overlap.

        Args:
            x, dst: As for `send`.
            out, src: As for `recv`.
            tag: That of both messages.

        Returns:
            A Work for `out`, which finishes when both halves have, or either has failed.

        Raises:
            TypeError, ValueError: A bad argument. Nothing is sent or received.

        Cancelling withdraws the receive, and the send goes on from a copy of `x`. `ProcessGroup`
        lists the keywords and the Work's errors.
        """
        return self.exchange(x, dst, out, src, tag, sync_op, use_calc_stream, timeout, stream)

    def send_object(self, obj, dst, tag=0, *, sync_op=None, use_calc_stream=False, timeout=None,
                    stream=None):
        """Send an object of any size.

        Args:
            obj: Any object. Leave arrays inside it unchanged until this finishes.
            dst: The receiver, which may be this rank; or None to do nothing.
            tag: From 0 to 2**62 - 1. Only a receive with the same tag takes the message.

        Returns:
            A Work for None.

        Raises:
            Exception: A bad argument, or whatever pickling raises. Nothing is sent.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.message(OP_SEND, SEND_OBJECT, obj, dst, tag, sync_op, use_calc_stream, timeout,
                            stream)

    def recv_object(self, src=ANY, tag=0, *, sync_op=None, use_calc_stream=False, timeout=None,
                    stream=None):
        """Receive the next object with this source and tag.

        Args:
            src: The sender, `aiocoll.ANY` for whichever is first, or None to do nothing.
            tag: That of the send, or `aiocoll.ANY`.

        Returns:
            A Work for the object, or for the error of unpickling it. Its `source` and `tag` are
            the message's.

        Raises:
            TypeError, ValueError: A bad argument. Nothing is sent or received.

        Cancelling withdraws the receive, and its message stays queued. `ProcessGroup` lists the
        keywords and the Work's errors.
        """
        return self.message(OP_RECEIVE, RECV_OBJECT, None, src, tag, sync_op, use_calc_stream,
                            timeout, stream)

    def probe(self, src=ANY, tag=0, *, sync_op=None, use_calc_stream=False, timeout=None,
              stream=None):
        """Wait for a message with this source and tag, and leave it queued.

        Args:
            src: The sender, `aiocoll.ANY` for whichever is first, or None to do nothing.
            tag: That of the send, or `aiocoll.ANY`.

        Returns:
            A Work for an `Envelope`, with the message's `source`, `tag`, `shape` and `dtype`.

        Raises:
            TypeError, ValueError: A bad argument.

        Cancelling withdraws it. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.message(OP_RECEIVE, PROBE, None, src, tag, sync_op, use_calc_stream, timeout,
                            stream)
