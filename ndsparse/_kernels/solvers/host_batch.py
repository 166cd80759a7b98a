"""Solving a batch of systems with SuperLU, on all of the host's cores."""

import collections
import os
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from ndsparse._kernels.solvers.superlu import HostFactors, as_scipy, factorise_on_host

# Python takes longer over a small matrix than SuperLU does, so a group of them goes as one
# block-diagonal matrix. Groups with more slots than this fall out of the cache.
_SLOTS_PER_GROUP = 2**15
# Large matrices take turns, since their factors can fill the memory.
_MOST_SLOTS_AT_ONCE = 2**22

Factorised = tuple[slice, HostFactors]


class _Request(NamedTuple):
    b: np.ndarray
    transpose: bool
    # Where the results go.
    x: np.ndarray
    singular: np.ndarray
    keeps_factors: bool


def _factorise(csr: Sequence[np.ndarray], groups: Sequence[slice]) -> Iterator[Factorised]:
    for group in groups:
        count = group.stop - group.start
        factors = factorise_on_host(as_scipy([x[group] for x in csr]), blocks=count)
        if count == 1 or factors.lu is not None:
            yield group, factors
        else:
            # A NaN or a zero pivot must spoil no matrix but its own.
            yield from _factorise(csr, [slice(i, i + 1) for i in range(group.start, group.stop)])


class _Share:
    """The groups of one thread. SciPy leaks factors unless the thread that made them frees them."""

    def __init__(self, csr: Sequence[np.ndarray], groups: Sequence[slice]) -> None:
        self._pending = _factorise(csr, groups)
        self.kept: list[Factorised] = []
        self.nbytes = 0

    def answer(self, request: _Request) -> None:
        if request.keeps_factors:
            self.kept.extend(self._pending)
            self.nbytes = sum(factors.nbytes for _, factors in self.kept)
        width = request.b.shape[-1]
        for group, factors in self.kept or self._pending:
            request.singular[group] = factors.is_singular
            with np.errstate(all="ignore"):
                solved = factors.solve(request.b[group].reshape(-1, width), request.transpose)
                request.x[group].reshape(-1, width)[:] = solved

    def serve(self, requests: queue.SimpleQueue[Any]) -> None:
        while (task := requests.get()) is not None:
            request, done = task
            try:
                self.answer(request)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)
        self.kept.clear()


# Shares that are no longer needed, by the thread that has to free them.
_closed: dict[int, list[_Share]] = collections.defaultdict(list)


def _free_closed_shares() -> None:
    own = _closed[threading.get_ident()]
    while own:
        own.pop().kept.clear()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class HostBatch:
    """Square matrices, given as CSR buffers with one leading axis. The first `solve` reads them."""

    def __init__(self, csr: Sequence[np.ndarray]) -> None:
        _free_closed_shares()
        count, slots = len(csr[0]), csr[0].shape[1] + csr[2].shape[1]
        step = max(_SLOTS_PER_GROUP // slots, 1)
        groups = [slice(first, min(first + step, count)) for first in range(0, count, step)]
        threads = min(len(groups), _usable_cores(), max(_MOST_SLOTS_AT_ONCE // slots, 1))
        # The caller takes a share too, so that a small job waits for no other thread.
        self._shares = [_Share(csr, groups[i::threads]) for i in range(threads)]
        self._own, *others = self._shares
        self._owner = threading.get_ident()
        self._queues: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in others]
        for share, requests in zip(others, self._queues, strict=True):
            threading.Thread(target=share.serve, args=(requests,), daemon=True).start()

    @property
    def nbytes(self) -> int:
        """Of the factors that were kept."""
        return sum(share.nbytes for share in self._shares)

    def solve(self, b: np.ndarray, transpose: bool, *, keep_factors: bool) -> Any:
        """The solutions for `b (count, n, width)`, and which matrices are singular.

        It can be called again only after `keep_factors`.
        """
        x, singular = np.full(b.shape, np.nan, b.dtype), np.zeros(len(b), bool)
        request = _Request(b, transpose, x, singular, keep_factors)
        answers: list[Future[None]] = [Future() for _ in self._queues]
        for requests, done in zip(self._queues, answers, strict=True):
            requests.put((request, done))
        try:
            self._own.answer(request)
        finally:
            # The buffers belong to XLA, so no thread may still read them after this call.
            wait(answers)
        for done in answers:
            done.result()
        return x, singular

    def close(self) -> None:
        """End the threads, and free the factors."""
        for requests in self._queues:
            requests.put(None)
        _closed[self._owner].append(self._own)
        _free_closed_shares()
