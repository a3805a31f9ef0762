"""Account for every ad of a raw chunk: as a pilot, one of its dynamic slots, a repeat, or set aside."""

import re
from dataclasses import dataclass, field
from hashlib import sha1
from operator import itemgetter
from typing import Any

import msgspec

from coretally._errors import BadDataError
from coretally._startd.fields import FIELDS, MOST_EXTRAS, USUAL_MEMORY
from coretally.schemas._accounts import TEXT_LIMIT_CHARS
from coretally.schemas._raw import StartdAds, Unreadable
from coretally.streams._pilots import values
from coretally.streams._pilots.sighting import PoolShare, Sighting, Slot
from coretally.streams._pilots.values import MOST_CORES, amount, label, mebibytes, whole

ADDRESS_BYTES = 8
_CLAIMED = frozenset(("Claimed", "Preempting"))
_DYNAMIC_PART = re.compile(r"_\d+(?=@|$)")


@dataclass(slots=True)
class ParsedPool:
    share: PoolShare
    unreadable: list[Unreadable] = field(default_factory=list)
    steps: int = 0  # dynamic slots
    non_final: int = 0  # dynamic slots that belong to no pilot in the poll
    duplicates: int = 0


class _Ad(msgspec.Struct, gc=False):
    """The values of FIELDS, in that order and unchecked."""

    name: Any
    started: Any
    kind: Any
    slot_id: Any
    address: Any
    heard: Any
    clock: Any
    state: Any
    free: Any
    cores: Any
    gpus: Any
    memory: Any
    busy: Any
    used: Any
    resident: Any
    children: Any
    machine: Any
    resource_name: Any
    site: Any


def parse(body: StartdAds, time: int) -> ParsedPool:
    """`time` is the poll's. Raises BadDataError if the chunk as a whole cannot be used."""
    if not len(body.rows) == len(body.lines) == len(body.collectors):
        raise BadDataError("the chunk does not give a line and a collector for each ad")
    if len(body.fields) > len(FIELDS) + MOST_EXTRAS or any(len(name) > 100 for name in body.fields):
        raise BadDataError("the chunk has too many attributes, or one with too long a name")
    if body.since is not None:
        values.required_time(body.since, "`since`")
    share = PoolShare(
        polled=True, all_answered=bool(body.answered) and not body.silent, close=body.close, since=body.since
    )
    parsed = ParsedPool(share, list(body.unreadable))
    _Poll(body, time, parsed).read()
    parsed.unreadable.sort(key=lambda row: row.line)
    return parsed


class _Poll:
    def __init__(self, body: StartdAds, time: int, into: ParsedPool) -> None:
        self._body, self._time, self._parsed = body, time, into
        self._extras = [(f"ad.{name}", index) for index, name in enumerate(body.fields) if name not in FIELDS]
        self._no_gpus = None if body.file else 0  # a poll asks for TotalSlotGPUs, and a file may have left it out

    def read(self) -> None:
        body, parsed, width = self._body, self._parsed, len(self._body.fields)
        arrange = itemgetter(*(body.fields.index(name) if name in body.fields else width for name in FIELDS))
        arranged = body.fields == FIELDS
        parents: list[tuple[int, _Ad]] = []
        dynamic: list[tuple[int, _Ad]] = []
        for index, row in enumerate(body.rows):
            try:
                if len(row) != width:
                    raise BadDataError(f"the ad has {len(row)} values where {width} are expected")
                ad = _Ad(*(row if arranged else arrange((*row, None))))
                self._check(ad)
            except BadDataError as error:
                self._set_aside(index, error)
                continue
            (dynamic if ad.kind == "dynamic" else parents).append((index, ad))

        families = self._families(parents, dynamic)
        freshest: dict[tuple[str, int], tuple[int, _Ad]] = {}
        for index, ad in parents:
            rival = freshest.setdefault((ad.name, ad.started), (index, ad))
            if rival[0] != index:
                if ad.heard > rival[1].heard:
                    freshest[ad.name, ad.started], index = (index, ad), rival[0]
                parsed.duplicates += 1 + len(families.get(index, ()))
        for index, ad in freshest.values():
            parsed.share.sightings.append(self._sighting(index, ad, families.get(index)))

    def _check(self, ad: _Ad) -> None:
        """Whatever the charge depends on must be sound. Other values that are not stay unknown."""
        values.required_name(ad.name)
        ad.started = values.required_time(ad.started, "DaemonStartTime")
        ad.heard = None if ad.heard is None else values.required_time(ad.heard, "LastHeardFrom")
        skewed = ad.heard is not None and type(ad.clock) is int and 0 <= ad.clock < values.LAST_TIME
        ad.clock = ad.heard - ad.clock if skewed else 0
        ad.heard = self._time if ad.heard is None or ad.heard > self._time else ad.heard
        if type(ad.address) is not str:
            ad.address = ""
        if type(ad.slot_id) is not int:
            ad.slot_id = None
        kind = ad.kind.lower() if type(ad.kind) is str else None
        if kind == "partitionable" or kind == "static":
            ad.cores = values.required_count(
                ad.free if ad.cores is None and kind == "static" else ad.cores, "TotalSlotCpus"
            )
            ad.gpus = self._no_gpus if ad.gpus is None else values.required_count(ad.gpus, "TotalSlotGPUs")
        elif kind != "dynamic":
            raise values.unusable("SlotType", ad.kind, "Partitionable, Dynamic or Static")
        ad.kind = kind

    def _families(self, parents: list[tuple[int, _Ad]], dynamic: list[tuple[int, _Ad]]) -> dict[int, dict[str, _Ad]]:
        """Each parent's dynamic slots from the same collector, by name."""
        collectors, parsed = self._body.collectors, self._parsed
        by_address: dict[tuple[int, str, int, int], int] = {}
        by_name: dict[tuple[int, str, int], int] = {}
        for index, ad in sorted(parents, key=lambda parent: -parent[1].heard) if dynamic else ():
            if ad.kind == "partitionable":
                by_name.setdefault((collectors[index], ad.name, ad.started), index)
                if ad.address and ad.slot_id is not None:
                    by_address.setdefault((collectors[index], ad.address, ad.started, ad.slot_id), index)
        families: dict[int, dict[str, _Ad]] = {}
        for index, ad in dynamic:
            parent = by_address.get((collectors[index], ad.address, ad.started, ad.slot_id))
            if parent is None:  # an address changes when a broker of connections restarts, and slots update in turn
                parent = by_name.get((collectors[index], _DYNAMIC_PART.sub("", ad.name, 1), ad.started))
            if parent is None:
                parsed.non_final += 1
                continue
            family = families.setdefault(parent, {})
            if (rival := family.setdefault(ad.name, ad)) is not ad:
                parsed.duplicates += 1
                if ad.heard > rival.heard:
                    family[ad.name] = ad
        return families

    def _sighting(self, index: int, ad: _Ad, family: dict[str, _Ad] | None) -> Sighting:
        claimed: int | None
        if ad.kind == "static":
            claimed = (ad.cores if ad.state in _CLAIMED else 0) if type(ad.state) is str else None
            jobs = [] if claimed == 0 else [ad]
        else:
            jobs = list(family.values()) if family else []
            if jobs and type(ad.children) is list:  # the collector keeps a slot whose removal it missed
                jobs = [job for job in jobs if job.heard >= ad.heard or job.name in ad.children]
                self._parsed.non_final += len(family or ()) - len(jobs)
            self._parsed.steps += len(jobs)
            free = whole(ad.free, ad.cores)
            claimed = None if free is None else ad.cores - free
        busy: float | None = 0.0 if claimed == 0 else None
        used = None
        for job in jobs:
            if (cores := amount(job.busy, MOST_CORES)) is not None:
                busy = cores + (busy or 0.0)
            if (size := _used_bytes(job)) is not None:
                used = size + (used or 0)

        attributes = {"slot_type": "static"} if ad.kind == "static" else {}
        for name, column in self._extras:
            if (value := self._body.rows[index][column]) is not None and value != "":
                attributes[name] = (value if type(value) is str else msgspec.json.encode(value).decode())[:500]
        site = label(ad.resource_name) or label(ad.site)
        slot = Slot(ad.name, ad.started, ad.cores, ad.gpus, mebibytes(ad.memory), site, label(ad.machine), attributes)
        address = sha1(ad.address.encode(), usedforsecurity=False).digest()[:ADDRESS_BYTES]
        return Sighting(slot, self._body.lines[index], address, ad.heard, ad.clock, claimed, busy, used)

    def _set_aside(self, index: int, error: BadDataError) -> None:
        shown = dict(zip(self._body.fields, self._body.rows[index], strict=False))
        name = shown.get("Name")
        text = msgspec.json.encode({key: value for key, value in shown.items() if value is not None}).decode()
        reason = f"{name:.200}: {error}" if type(name) is str else f"an ad: {error}"
        self._parsed.unreadable.append(Unreadable(self._body.lines[index], reason, text[:TEXT_LIMIT_CHARS]))


def _used_bytes(job: _Ad) -> int | None:
    if job.used == USUAL_MEMORY:
        kibibytes = whole(job.resident, values.MOST_MIB)
        return None if kibibytes is None else (kibibytes + 1023) // 1024 * values.MIB
    return mebibytes(job.used)
