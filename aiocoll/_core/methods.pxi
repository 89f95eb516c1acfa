# The public collectives on arrays, which only name their op type and pass their arguments on.

cdef int ALL_REDUCE = CODES["all_reduce"]
cdef int REDUCE = CODES["reduce"]
cdef int SCAN = CODES["scan"]
cdef int EXCLUSIVE_SCAN = CODES["exclusive_scan"]
cdef int REDUCE_SCATTER = CODES["reduce_scatter"]
cdef int BROADCAST = CODES["broadcast"]
cdef int ALL_GATHER = CODES["all_gather"]
cdef int GATHER = CODES["gather"]
cdef int SCATTER = CODES["scatter"]
cdef int ALL_TO_ALL = CODES["all_to_all"]
cdef int BARRIER = CODES["barrier"]
cdef int ALL_GATHER_V = CODES["all_gather_v"]
cdef int GATHER_V = CODES["gather_v"]
cdef int SCATTER_V = CODES["scatter_v"]
cdef int ALL_TO_ALL_V = CODES["all_to_all_v"]


@cython.no_gc_clear
cdef class Collectives(Group):
    def all_reduce(self, x, op="sum", *, out=None, sync_op=None, use_calc_stream=False, name=None,
                   timeout=None, stream=None):
        """Reduce `x` over all ranks.

        Args:
            x: An array of one shape and dtype on all ranks, a scalar, or a tree of those in
                dicts, lists and tuples.
            op: A `ReduceOp`, or its lower-case name.
            out: An array or tree like `x` for the result. Without it, `x` is overwritten.

        Returns:
            A Work for `out`, for `x`, or for a new scalar or tree of them.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(ALL_REDUCE, x, out, op, None, sync_op, use_calc_stream, name,
                               timeout, stream)

    def reduce(self, x, dst, op="sum", *, out=None, sync_op=None, use_calc_stream=False, name=None,
               timeout=None, stream=None):
        """Reduce `x` over all ranks, onto one. No array of another rank is changed.

        Args:
            x: An array of one shape and dtype on all ranks, a scalar, or a tree of those in
                dicts, lists and tuples.
            dst: The rank that gets the reduction.
            op: A `ReduceOp`, or its lower-case name.
            out: An array or tree like `x` for the result. Without it, `dst` overwrites `x`.

        Returns:
            A Work for `out`, for `x`, or for a new scalar or tree of them. Only on `dst` is it
            the reduction.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(REDUCE, x, out, op, dst, sync_op, use_calc_stream, name, timeout,
                               stream)

    def scan(self, x, op="sum", *, out=None, exclusive=False, sync_op=None, use_calc_stream=False,
             name=None, timeout=None, stream=None):
        """Reduce `x` over ranks 0 to this one.

        Args:
            x: An array of one shape and dtype on all ranks, or a scalar.
            op: A `ReduceOp`, or its lower-case name.
            out: An array like `x` for the result. Without it, `x` is overwritten.
            exclusive: Leave this rank's own `x` out. Rank 0 then gets the identity of `op`.

        Returns:
            A Work for `out`, for `x`, or for a new scalar.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(EXCLUSIVE_SCAN if exclusive else SCAN, x, out, op, None, sync_op,
                               use_calc_stream, name, timeout, stream)

    def reduce_scatter(self, x, op="sum", *, out=None, sync_op=None, use_calc_stream=False,
                       name=None, timeout=None, stream=None):
        """Reduce `x` over all ranks, and give each rank its equal part of axis 0.

        Args:
            x: An array whose axis 0 divides by the group's size.
            op: A `ReduceOp`, or its lower-case name.
            out: An array for this rank's part. Without it, one is made.

        Returns:
            A Work for this rank's part.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(REDUCE_SCATTER, x, out, op, None, sync_op, use_calc_stream, name,
                               timeout, stream)

    def broadcast(self, x, src, *, sync_op=None, use_calc_stream=False, name=None, timeout=None,
                  stream=None):
        """Fill `x` from that of one rank.

        Args:
            x: An array of one shape and dtype on all ranks, a scalar, or a tree of those in
                dicts, lists and tuples.
            src: The rank whose values all get.

        Returns:
            A Work for `x`, or for a new scalar or tree of them.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(BROADCAST, x, None, None, src, sync_op, use_calc_stream, name,
                               timeout, stream)

    def all_gather(self, x, *, out=None, sync_op=None, use_calc_stream=False, name=None,
                   timeout=None, stream=None):
        """Give every rank a stack of every rank's `x`.

        Args:
            x: An array of one shape and dtype on all ranks, or a scalar.
            out: An array of shape `(size, *x.shape)`. Without it, one is made.

        Returns:
            A Work for the stack.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(ALL_GATHER, x, out, None, None, sync_op, use_calc_stream, name,
                               timeout, stream)

    def gather(self, x, dst, *, out=None, sync_op=None, use_calc_stream=False, name=None,
               timeout=None, stream=None):
        """Give one rank a stack of every rank's `x`.

        Args:
            x: An array of one shape and dtype on all ranks.
            dst: The rank that gets the stack.
            out: On `dst`, an array of shape `(size, *x.shape)`. Without it, one is made.

        Returns:
            A Work for the stack on `dst`, and for None elsewhere.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(GATHER, x, out, None, dst, sync_op, use_calc_stream, name, timeout,
                               stream)

    def scatter(self, x, src, *, out, sync_op=None, use_calc_stream=False, name=None, timeout=None,
                stream=None):
        """Give each rank its row of one rank's `x`.

        Args:
            x: On `src`, an array of shape `(size, *out.shape)`. Other ranks may pass None.
            src: The rank that has `x`.
            out: The array to fill from `x[rank]`.

        Returns:
            A Work for `out`.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(SCATTER, x, out, None, src, sync_op, use_calc_stream, name, timeout,
                               stream)

    def all_to_all(self, x, *, out=None, sync_op=None, use_calc_stream=False, name=None,
                   timeout=None, stream=None):
        """Send equal part `j` of axis 0 to rank `j`.

        Args:
            x: An array whose axis 0 divides by the group's size.
            out: An array like `x` for the result. Without it, one is made.

        Returns:
            A Work for the array whose part `j` came from rank `j`.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(ALL_TO_ALL, x, out, None, None, sync_op, use_calc_stream, name,
                               timeout, stream)

    def barrier(self, *, sync_op=None, use_calc_stream=False, name=None, timeout=None, stream=None):
        """Finish once every rank has called it.

        Returns:
            A Work for None.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(BARRIER, None, None, None, None, sync_op, use_calc_stream, name,
                               timeout, stream)

    def all_gather_v(self, x, *, out=None, sync_op=None, use_calc_stream=False, name=None,
                     timeout=None, stream=None):
        """Give every rank every rank's `x`, whose lengths along axis 0 may differ.

        Args:
            x: An array whose dtype and other axes are the same on all ranks.
            out: A list with an array of the right shape for each part, or one array that the
                parts fill along axis 0. If it does not fit, every rank gets a `MismatchError`.

        Returns:
            A Work for `out`, or else for a list of new arrays.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(ALL_GATHER_V, x, out, None, None, sync_op, use_calc_stream, name,
                               timeout, stream)

    def gather_v(self, x, dst, *, out=None, sync_op=None, use_calc_stream=False, name=None,
                 timeout=None, stream=None):
        """Give one rank every rank's `x`, whose lengths along axis 0 may differ.

        Args:
            x: An array whose dtype and other axes are the same on all ranks.
            dst: The rank that gets them. The others ignore `out`.
            out: A list with an array of the right shape for each part, or one array that the
                parts fill along axis 0. If it does not fit, every rank gets a `MismatchError`.

        Returns:
            A Work for `out`, or else for a list of new arrays. Off `dst`, for None.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(GATHER_V, x, out, None, dst, sync_op, use_calc_stream, name, timeout,
                               stream)

    def scatter_v(self, parts, src, *, out=None, sync_op=None, use_calc_stream=False, name=None,
                  timeout=None, stream=None):
        """Give each rank its part of one rank's list.

        Args:
            parts: On `src`, an array for each rank, which differ at most along axis 0. Other
                ranks may pass None.
            src: The rank that has `parts`.
            out: An array for this rank's part. If it does not fit, every rank gets a
                `MismatchError`.

        Returns:
            A Work for `out`, or else for a new array of the sender's dtype and kind.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(SCATTER_V, parts, out, None, src, sync_op, use_calc_stream, name,
                               timeout, stream)

    def all_to_all_v(self, parts, *, out=None, sync_op=None, use_calc_stream=False, name=None,
                     timeout=None, stream=None):
        """Send `parts[j]` to rank `j`.

        Args:
            parts: An array for each rank, of any shapes. All ranks use one dtype.
            out: A list with an array of the right shape for each part, or one array that the
                parts fill along axis 0. If it does not fit, every rank gets a `MismatchError`.

        Returns:
            A Work for `out`, or else for a list of what each rank had for this one.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        return self.collective(ALL_TO_ALL_V, parts, out, None, None, sync_op, use_calc_stream, name,
                               timeout, stream)
