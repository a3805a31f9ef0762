"""Apply the ordered rules that give a record its VO, project and user, or mark it as billed elsewhere."""

from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from coretally.schemas._rules import MapRule
from coretally.schemas._usage import UsageRecord

_CONDITIONS = ("kind", "reporter", "site", "source", "queue", "user", "group", "account")


class Mapper:
    """For each field, the first rule that matches and sets it wins. Conditions see what the source said."""

    def __init__(self, rules: tuple[MapRule, ...]) -> None:
        self._rules = rules
        self._changes = lru_cache(maxsize=50_000)(self._decide)

    def __call__(self, record: UsageRecord) -> UsageRecord:
        fields, attributes = self._changes(
            record.kind, record.reporter, record.site, record.source, record.queue, record.user, record.group,
            record.project,
        )  # fmt: skip
        if record.billed_elsewhere:  # the source's own word stands
            fields = fields | {"billed_elsewhere": True}
        return replace(record, **fields, attributes=record.attributes | attributes) if fields else record

    def _decide(self, *values: str | None) -> tuple[dict[str, Any], dict[str, str]]:
        given = dict(zip(_CONDITIONS, values, strict=True))
        fields: dict[str, Any] = {}
        attributes: dict[str, str] = {}
        for rule in self._rules:
            if not all(_matches(given[name], patterns) for name, patterns in rule.when.items()):
                continue
            vo, reportable = rule.vo_of_user.get(given["user"] or "", (rule.vo, rule.vo))
            if "vo" not in fields and reportable and reportable != vo:
                attributes["reportable_vo"] = reportable
            offered = {
                "vo": given["group"] if rule.vo_from_group else vo,
                "project": rule.project,
                "user": rule.user,
                "billed_elsewhere": rule.billed_elsewhere,
            }
            fields = {name: value for name, value in offered.items() if value is not None} | fields
        for field, condition, attribute in (("project", "account", "account"), ("user", "user", "local_user")):
            if (original := given[condition]) and fields.get(field, original) != original:
                attributes[attribute] = original
        return fields, attributes


def _matches(value: str | None, patterns: tuple[str, ...]) -> bool:
    return value is not None and any(fnmatchcase(value, pattern) for pattern in patterns)
