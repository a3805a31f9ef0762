"""The settings that decide whether a record is sent and under which names, in the form that the ledger keeps."""

import re
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct

from coretally._config.sinks import GratiaSettings, GratiaSite
from coretally.schemas._usage import UsageRecord


class Sender(NamedTuple):
    """Records with the same sender get the same names."""

    site: str
    pilot: bool


class Naming(Struct, frozen=True, forbid_unknown_fields=True):
    """`site_name` is None where each site keeps its own."""

    probe_name: str
    pilot_probe_name: str
    site_name: str | None
    grid: str
    cutover: float | None
    require_vo: bool


class Resolved(NamedTuple):
    probe_name: str
    site_name: str
    grid: str
    cutover: float | None
    require_vo: bool


class Terms(Struct, frozen=True, forbid_unknown_fields=True):
    usual: Naming
    sites: dict[str, Naming]

    def of(self, sender: Sender) -> Resolved:
        naming = self.sites.get(sender.site, self.usual)
        site = naming.site_name or sender.site
        pattern = naming.pilot_probe_name if sender.pilot else naming.probe_name
        probe = pattern.replace("{site}", re.sub("[^A-Za-z0-9-]", "-", site).strip("-"))
        return Resolved(probe, site, naming.grid, None if sender.pilot else naming.cutover, naming.require_vo)


def terms_of(settings: GratiaSettings) -> Terms:
    def naming(own: GratiaSite) -> Naming:
        cutover = own.cutover or settings.cutover
        return Naming(
            probe_name=own.probe_name or settings.probe_name,
            pilot_probe_name=own.probe_name or settings.pilot_probe_name or settings.probe_name,
            site_name=own.name,
            grid=own.grid or settings.grid,
            cutover=cutover.timestamp() if cutover else None,
            require_vo=settings.require_vo if own.require_vo is None else own.require_vo,
        )

    return Terms(naming(GratiaSite()), {site: naming(own) for site, own in settings.sites.items()})


def sender_of(record: UsageRecord) -> Sender:
    return Sender(record.site, record.kind == "pilot")


def distinct(probe_name: str, site_name: str) -> str:
    """For a site whose ProbeName another has taken: in GRACC their summaries would overwrite each other."""
    return f"{probe_name}-{blake2b(site_name.encode(), digest_size=4).hexdigest()}"


def why_not_sent(record: UsageRecord, terms: Resolved) -> str | None:
    if record.change == "retracted":
        return "retracted"
    if record.billed_elsewhere:
        return "billed elsewhere"
    if record.start_time is None or record.end_time is None:
        return "never ran"
    if record.wall_seconds is None or record.cores is None:  # Gratia would take them for 0 and 1
        return "size unknown"
    if terms.cutover is not None and record.end_time.timestamp() < terms.cutover:
        return "before the cut-over"
    if terms.require_vo and not record.vo:
        return "no VO"
    return None
