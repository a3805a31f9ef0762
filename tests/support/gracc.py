"""What GRACC makes of a record: the collector's flat document, and the id under which Logstash stores it.

It shares no code with the sender. The XML parser is stricter than the collector's about text outside the root
element, and turns a literal tab or line break in an attribute into a space, where the collector keeps it.
"""

import hashlib
import json
import re
from datetime import datetime
from xml.etree.ElementTree import TreeBuilder
from xml.parsers import expat

RECORDS = {"JobUsageRecord", "UsageRecord"}
IDENTITIES = {
    "JobIdentity": {"GlobalJobId", "LocalJobId", "ProcessId"},
    "UserIdentity": {"GlobalUsername", "LocalUserId", "VOName", "ReportableVOName", "CommonName", "DN"},
}
NOT_MODELLED = {"Origin", "ConsumableResource", "PhaseResource", "VolumeResource", "TimeDuration", "TimeInstant"}
UNHASHED = {"RecordId", "CreateTime", "GlobalUsername", "LocalUserId", "VOName", "ReportableVOName", "CommonName"}
UNHASHED |= {"SiteName", "Grid", "RawXML", "type", "@timestamp", "@received", "@version"}
CASTS = {"Processors": int, "Njobs": int, "NodeCount": int, "Memory": float, "Swap": float, "Network": float}

TIME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:[.,]\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)
DURATION = re.compile(r"P(?:(\d+)W|(?:(\d+)Y)?(?:(\d+)M)?(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d*\.?\d+)S)?)?)")
UNIT_SECONDS = (7 * 86400, 365 * 86400, 30 * 86400, 86400, 3600, 60, 1)


class BadXml(ValueError):
    """The collector would fail to unmarshal this."""


def flatten(xml_text):
    """The documents, less RawXML, that the collector publishes for an envelope. It drops unknown elements."""
    envelope = _parse(xml_text)
    if envelope.tag != "RecordEnvelope":
        raise BadXml(f"{envelope.tag} is not an envelope")
    return [_document(record) for record in envelope if record.tag in RECORDS]


def flatten_record(xml_text):
    record = _parse(xml_text)
    if record.tag not in RECORDS:
        raise BadXml(f"{record.tag} is not a record")
    return _document(record)


def document_id(document):
    """Equal for two documents just when Logstash's ids are. The digest itself is not claimed to be Logstash's."""
    hashed = {key: value for key, value in document.items() if key not in UNHASHED}
    for key in hashed.keys() & CASTS:
        number = re.match(r"\s*[+-]?\d+(\.\d+)?", str(hashed[key]))  # Ruby reads the leading number, or else 0
        hashed[key] = CASTS[key](float(number[0]) if number else 0)
    return hashlib.md5(json.dumps(hashed, sort_keys=True).encode(), usedforsecurity=False).hexdigest()


def _parse(xml_text):
    """A tree of local names: the collector looks at neither prefixes nor namespaces."""
    tree, parser = TreeBuilder(), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = lambda tag, attributes: tree.start(
        tag.rpartition(":")[2], {name.rpartition(":")[2]: value for name, value in attributes.items()}
    )
    parser.EndElementHandler = lambda tag: tree.end(tag.rpartition(":")[2])
    parser.CharacterDataHandler = tree.data
    try:
        parser.Parse(xml_text.encode(errors="surrogatepass"), True)
    except expat.ExpatError as error:
        raise BadXml(str(error)) from None
    return tree.close()


def _document(record):
    document = {"type": "JobUsageRecord", "WallDuration": 0, "CpuDuration": 0}
    for element in record:
        name, text = element.tag, _text(element)
        if name in NOT_MODELLED:
            raise NotImplementedError(f"the collector has rules for {name} that are missing here")
        if name == "RecordIdentity":
            created = element.get("createTime")
            fields = {"RecordId": element.get("recordId"), "CreateTime": None if created is None else _time(created)}
        elif name in IDENTITIES:
            fields = {child.tag: _text(child) for child in element if child.tag in IDENTITIES[name]}
        elif name in {"StartTime", "EndTime", "QueueTime"}:
            fields = {name: _time(text)}
        elif name == "WallDuration":
            fields = {name: _seconds(text)} | _attributes(name, element, "description")
        elif name == "CpuDuration":
            usage, seconds = element.get("usageType", ""), _seconds(text)
            fields = {name: _number(document[name] + max(seconds, 0)), f"{name}_{usage}": seconds if usage else None}
            fields |= _attributes(f"{name}_{usage}", element, "description")
        elif name == "Resource":
            key = "Resource_" + re.sub("[. ]", "-", element.get("description") or "unknown")
            document[key] = text  # the only text that is kept when empty
            fields = _attributes(key, element, "unit", "phaseUnit", "storageUnit")
        else:
            kept = "description", "unit", "phaseUnit", "storageUnit", "formula", "metric"
            fields = {name: text} | _attributes(name, element, *kept)
        document |= {key: value for key, value in fields.items() if value not in (None, "")}
    kind = document.pop("Resource_ResourceType", "") or "Batch"
    return {"ResourceType": "Payload" if kind == "BatchPilot" else kind} | document


def _text(element):
    return (element.text or "") + "".join(child.tail or "" for child in element)


def _attributes(key, element, *names):
    given = {name: value for name in names if (value := element.get(name))}
    return {f"{key}_{name}": _seconds(value) if name == "phaseUnit" else value for name, value in given.items()}


def _time(text):
    """RFC 3339 with the fraction cut and the offset kept."""
    if not (found := TIME.fullmatch(text)):
        raise BadXml(f"{text!r} is not a time with a zone")
    try:
        time = datetime.fromisoformat(found[1] + found[2]).isoformat().replace("+00:00", "Z")
    except ValueError as error:
        raise BadXml(str(error)) from None
    return None if time == "0001-01-01T00:00:00Z" else time  # Go's zero value


def _seconds(text):
    """Never an error: whatever surrounds the readable part is ignored, and 64 bits of nanoseconds wrap round."""
    if not (found := DURATION.search(text)):
        return 0
    parts = [float(part or 0) for part in found.groups()]
    whole = sum(int(part) * unit for part, unit in zip(parts, UNIT_SECONDS, strict=True))
    nanoseconds = (whole * 10**9 + int(parts[-1] % 1 * 1e9) + 2**63) % 2**64 - 2**63
    return _number(nanoseconds / 10**9)


def _number(value):
    """The collector's JSON has no decimal point in a whole number."""
    return int(value) if value == int(value) else value
