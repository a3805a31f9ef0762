"""When the runner hands a batch to its writer."""

import pytest

from coretally._sinks.runner import _gather


class Arrivals:
    """A consumer whose calls each find the next of these lists waiting."""

    def __init__(self, *lists):
        self.lists = list(lists)

    def consume(self, most, timeout):
        return self.lists.pop(0)[:most]


@pytest.mark.parametrize(
    ("arrivals", "batch"),
    [
        pytest.param([[1], [2, 3], [], [4]], [1, 2, 3], id="a lull ends it"),
        pytest.param([[], [], [1], []], [1], id="a lull before its first message does not"),
        pytest.param([[1, 2, 3], [4, 5, 6]], [1, 2, 3, 4], id="it is never over its size"),
    ],
)
def test_a_batch_does_not_wait_out_its_time(arrivals, batch):
    assert _gather(Arrivals(*arrivals), most=4, seconds=3600) == batch


def test_a_batch_ends_when_its_time_is_up():
    assert _gather(Arrivals([1]), most=4, seconds=0) == []
