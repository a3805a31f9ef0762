"""Notice a consumer that has forgotten every broker, and so will wait in silence for ever.

The last broker to shut down answers for a moment that the cluster has no brokers. librdkafka then drops them all, and
does not go back to its bootstrap servers (its issue 5301). Only a new client helps.
"""

from typing import Any

import msgspec

from coretally._runtime.errors import TransientError

_REPORT_SECONDS = 5


class _Broker(msgspec.Struct):
    source: str


class _Statistics(msgspec.Struct):
    brokers: dict[str, _Broker]


class BrokerWatch:
    """Follows one consumer's statistics. That consumer must be polled steadily, or they would pile up."""

    def __init__(self) -> None:
        self.is_stranded = False

    @property
    def options(self) -> dict[str, Any]:
        return {"statistics.interval.ms": int(_REPORT_SECONDS * 1000), "stats_cb": self._note}

    def require_a_broker(self) -> None:
        if self.is_stranded:
            raise TransientError("the consumer has forgotten every broker, as it can when the last one shuts down")

    def _note(self, text: str) -> None:
        brokers = msgspec.json.decode(text, type=_Statistics).brokers.values()
        self.is_stranded = not any(broker.source in ("configured", "learned") for broker in brokers)
