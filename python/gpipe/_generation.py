"""Requests for new tokens. Several may be open at once, and share the model's steps."""

from __future__ import annotations

import ctypes
import operator
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpipe._arrays import Array, describe
from gpipe._errors import ArgumentError, Error
from gpipe._native import CRequests, CSampling, CToken, Handle

GOES_ON, ENDS_AT_CONTEXT, ENDS_NOT_FINITE = 0, 3, 4


def _in_range(name: str, value: int, end: int) -> int:
    if not 0 <= operator.index(value) < end:
        raise ArgumentError(f"{name} must be from 0 to {end - 1}, not {value}")
    return value


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    stop_tokens: Sequence[int]

    def for_c(self) -> CSampling:
        if self.top_p == 0:  # The C API would take that for none.
            raise ArgumentError("top_p must be above 0, and at most 1")
        stops = [_in_range("stop_token", token, 2**63) for token in self.stop_tokens]
        return CSampling(
            _in_range("max_new_tokens", self.max_new_tokens, 2**63),
            self.temperature,
            _in_range("top_k", self.top_k, 2**63),
            self.top_p,
            _in_range("seed", self.seed, 2**64),
            (ctypes.c_int64 * len(stops))(*stops),
            len(stops),
        )


class Requests:
    """A poll gives tokens of all requests, so this keeps each until its own stream asks."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.submitted = 0
        self.lock = threading.RLock()
        self.inboxes: dict[int, deque[tuple[int, int, int]]] = {}
        """For each request that has not ended: its stream's requests, tokens and endings."""
        self.abandoned: list[int] = []
        """Those of streams that were collected, perhaps in the middle of another call."""

    def cancel_abandoned(self) -> None:
        while self.abandoned:
            if self.inboxes.pop(request := self.abandoned.pop(), None) is not None:
                self.handle.call("gpipe_cancel", ctypes.c_int64(request))

    def poll(self, capacity: int) -> None:
        self.cancel_abandoned()
        tokens, count = (CToken * capacity)(), ctypes.c_size_t()
        self.handle.call("gpipe_poll", tokens, ctypes.c_size_t(capacity), ctypes.byref(count))
        if count.value == 0:
            raise Error("an earlier failure ended this request")
        for new in tokens[: count.value]:
            self.inboxes[new.request].append((new.request, new.token, new.ending))
            if new.ending != GOES_ON:
                del self.inboxes[new.request]


class TokenStream(Iterator[tuple[int, int]]):
    """Gives each new token as it comes, after the number of its prompt. `close` ends it early."""

    def __init__(
        self, requests: Requests, arrays: Mapping[str, Array], sampling: Sampling, capacity: int
    ) -> None:
        self._requests, self._capacity = requests, capacity
        self._inbox: deque[tuple[int, int, int]] = deque()
        self._open: set[int] = set()
        given = CRequests()
        with requests.lock:
            own = ctypes.byref(sampling.for_c())
            requests.handle.call("gpipe_submit", *describe(arrays), own, ctypes.byref(given))
            self._open.update(range(given.first, given.first + given.count))
            requests.inboxes |= dict.fromkeys(self._open, self._inbox)
            requests.submitted += given.count
        self._first: int = given.first
        self.prompts: int = given.count

    def __next__(self) -> tuple[int, int]:
        if not self._open:
            raise StopIteration
        with self._requests.lock:
            while not self._inbox:
                self._requests.poll(self._capacity)
        request, token, ending = self._inbox.popleft()
        prompt = request - self._first
        if ending != GOES_ON:
            self._open.remove(request)
        if ending == ENDS_NOT_FINITE:
            self.close()
            raise Error(f"the logits of prompt {prompt} are not finite")
        if ending == ENDS_AT_CONTEXT:
            warnings.warn("a request has ended early, at the end of the context", stacklevel=2)
        return prompt, token

    def close(self) -> None:
        self._requests.abandoned += self._open
        self._open = set()

    __del__ = close
