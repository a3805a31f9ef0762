"""The register of sites, stages and subscribers. Its topic keeps every change, as a record of who had access when."""

import msgspec

from coretally._errors import SetupError
from coretally._kafka import topics
from coretally._kafka.cluster import Cluster
from coretally._kafka.reading import read_compacted
from coretally._kafka.writing import AckedWriter
from coretally.schemas._members import Member


def members_of(cluster: Cluster) -> dict[str, Member]:
    topic = cluster.topics.members
    try:
        found = [msgspec.json.decode(value, type=Member) for value in read_compacted(cluster, topic).values()]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read {topic} ({error}); if a later release wrote it, upgrade coretally") from error
    return {member.key: member for member in found}


def store_member(cluster: Cluster, member: Member) -> None:
    cluster.ensure_topic(cluster.topics.members, 1, topics.FOREVER)
    writer = AckedWriter(cluster)
    writer.write(cluster.topics.members, msgspec.json.encode(member), member.key.encode())
    writer.flush()
