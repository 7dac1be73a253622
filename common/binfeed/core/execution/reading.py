"""Reads batches ahead of their use, and once for several readers."""

import queue
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from copy import copy
from typing import TypeVar

Item = TypeVar("Item")


def read_ahead(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Yield the same items, each fetched on another thread while the one before it is in use.

    Closing this closes `items`.
    """
    requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
    fetched: queue.SimpleQueue[tuple[Item] | BaseException] = queue.SimpleQueue()

    def fetch() -> None:
        try:
            with closing(items):
                while requests.get():
                    fetched.put((next(items),))
        except BaseException as error:
            fetched.put(error)

    # A daemon, so that Ctrl-C does not wait for a read from a dead network mount.
    threading.Thread(target=fetch, daemon=True).start()
    try:
        requests.put(True)
        while not isinstance(outcome := fetched.get(), StopIteration):
            if isinstance(outcome, BaseException):
                raise outcome
            requests.put(True)
            yield outcome[0]
    finally:
        requests.put(False)


def shared(items: Iterator[Item], readers: int) -> list[Iterator[Item]]:
    """Give each reader a copy of every item, to keep or change. itertools.tee would hold dozens at a time."""
    waiting: list[deque[Item]] = [deque() for _ in range(readers)]

    def reading(own: deque[Item]) -> Iterator[Item]:
        while True:
            if own:
                yield own.popleft()
            elif (item := next(items, None)) is None:
                return
            else:
                for other in waiting:
                    if other is not own:
                        other.append(copy(item))
                yield item

    return [reading(own) for own in waiting]
