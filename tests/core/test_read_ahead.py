"""Reading in a thread, while the caller works."""

import threading
from itertools import count

import pytest

from shiftplug._core.runtime import read_ahead


@pytest.mark.parametrize("ahead", [1, 3, 20])
def test_items_keep_their_order_and_an_error_comes_in_its_turn(ahead):
    def failing():
        yield from range(5)
        raise KeyError("sixth")

    assert list(read_ahead(iter(range(5)), ahead)) == [0, 1, 2, 3, 4]
    items = read_ahead(failing(), ahead)
    assert [next(items) for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(KeyError, match="sixth"):
        next(items)


def test_it_reads_that_far_ahead_and_no_further_and_its_thread_ends():
    taken, threads, reached = [], set(), threading.Event()

    def endless():
        for number in count():
            taken.append(number)
            threads.add(threading.current_thread())
            if number == 3:
                reached.set()
            yield number

    items = read_ahead(endless(), 3)
    assert next(items) == 0
    assert reached.wait(30)
    items.close()
    (thread,) = threads
    thread.join(30)
    assert (taken, thread.is_alive()) == ([0, 1, 2, 3], False)
