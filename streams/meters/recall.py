"""What a source is given to make records again from the table, when `usage` has lost them."""

from typing import NamedTuple

from coretally._schemas.control.rules import Rules
from coretally._schemas.record import Origin


class Recall(NamedTuple):
    """One entry of the table, and what its records say that the entry does not."""

    key: str
    stored: bytes
    generation: int
    reporter: str
    source: str
    rules: Rules
    origin: Origin
