"""A stage's own record of its progress."""

import threading
from types import SimpleNamespace

from coretally import _pulse


def test_two_concerns_that_are_met_at_once_are_both_kept(monkeypatch):
    other = threading.Thread(target=_pulse.met, args=["second"])

    def interrupted_clock():
        if other.ident is None:
            other.start()
            other.join(0.1)
        return 7

    monkeypatch.setattr(_pulse, "state", _pulse._State(None))
    monkeypatch.setattr(_pulse, "time", SimpleNamespace(time=interrupted_clock))
    _pulse.met("first")
    other.join()
    assert _pulse.state.concerns == {"first": 7, "second": 7}
