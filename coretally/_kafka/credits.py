"""Read the refunds and grants, which are kept on `generations`."""

import msgspec

from coretally._kafka.cluster import Cluster
from coretally._kafka.reading import read_latest
from coretally._runtime.errors import SetupError
from coretally._schemas.billing.credits import AnyCredit

CREDIT_PREFIX = b"credit/"
_credit = msgspec.json.Decoder(AnyCredit).decode


def credits_of(cluster: Cluster, *, with_revoked: bool = False) -> list[AnyCredit]:
    """List the credits in force, the oldest first. Asking again reads only what is new."""
    topic = cluster.topics.generations
    stored = read_latest(cluster, topic, (CREDIT_PREFIX,))
    try:
        credits = sorted(map(_credit, stored.values()), key=lambda credit: (credit.made, credit.id))
    except msgspec.DecodeError as error:
        raise SetupError(
            f"cannot read a credit in {topic} ({error}); if a later release wrote it, upgrade coretally"
        ) from error
    return [credit for credit in credits if with_revoked or not credit.revoked]
