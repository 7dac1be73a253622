import threading

import pytest

from binfeed.core.execution.reading import read_ahead, shared


def test_exactly_one_item_is_read_ahead():
    fetched = [threading.Event() for _ in range(5)]

    def items():
        for number, event in enumerate(fetched):
            event.set()
            yield number

    ahead = read_ahead(items())
    assert next(ahead) == 0
    assert fetched[1].wait(30)
    assert not fetched[2].wait(0.05)
    assert list(ahead) == [1, 2, 3, 4]


def test_a_failed_read_arrives_in_its_place():
    ahead = read_ahead(1 / number for number in (1, 0))
    assert next(ahead) == 1
    with pytest.raises(ZeroDivisionError):
        next(ahead)


def test_leaving_early_ends_the_thread():
    ahead = read_ahead(threading.current_thread() for _ in range(9))
    thread = next(ahead)
    ahead.close()
    thread.join(30)
    assert not thread.is_alive()


def test_each_reader_gets_its_own_copy_of_what_is_read_once():
    first, second = shared(iter([[1], [2], [3]]), 2)
    next(first).clear()
    assert (next(second), next(second)) == ([1], [2])
    assert (list(first), list(second)) == ([[2], [3]], [[3]])
