"""`status` and `health`."""

import re
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from coretally import _pulse
from coretally._cli.common import ConfigOption, connected, start
from coretally._cli.output import TIME, Format, FormatOption, Printer, say
from coretally._config import STAGES
from coretally._errors import CoretallyError, SetupError

if TYPE_CHECKING:
    from coretally._kafka.heartbeats import Heard

_SHOWN = {
    "site": "", "source": "", "state": "", "version": "", "heard": TIME, "cursor": TIME, "clock_skew_seconds": ",",
    "spooled_chunks": ",", "unmetered_chunks": ",", "rows_set_aside": ",",
    "last_error": "",
}  # fmt: skip
_FIELDS = (*_SHOWN, "last_error_time", "spooled_bytes")
_MISSED = 3  # heartbeats, after which a source is silent
_PULSE_SECONDS = 120


def status(form: FormatOption = Format.TABLE, config: ConfigOption = None) -> None:
    """Show each source's last heartbeat: its version, cursor, spool and last error. At a site, only its own."""
    from coretally._kafka.accounts import source_accounts
    from coretally._kafka.generations import history_of
    from coretally._kafka.heartbeats import heartbeats_of

    settings = start(config, "status")
    with connected(settings, briefly=True) as cluster:
        names = cluster.topics
        accounts = source_accounts(cluster) if settings.central else []
        history = history_of(cluster) if settings.central else None
        if history and history.open_replay and history.open_replay.is_taking_over:
            say("metering is paused until `coretally replay promote` has finished; if it has stopped, run it again")
        metered = {a.topic: {"unmetered_chunks": a.waiting, "rows_set_aside": a.counts.rejected} for a in accounts}
        own = names.of_site("" if settings.central else settings.site)
        topics = [
            topic for topic in cluster.topic_names() if re.match(names.raw_pattern, topic) and topic.startswith(own)
        ]
        sources = [names.site_and_source(topic) for topic in topics]
        heard = {site: heartbeats_of(cluster, site) for site in {site for site, _ in sources}}
    rows = [
        dict.fromkeys(_FIELDS)
        | {"site": site, "source": source, "state": "unknown"}
        | metered.get(topic, {})
        | (_told(heard[site][source], time.time()) if source in heard[site] else {})
        for topic, (site, source) in zip(topics, sources, strict=True)
    ]
    Printer(form, _FIELDS, _SHOWN, widest=100).print(rows)
    if not rows:
        say("there is no raw topic that this login may see")


def _told(heard: "Heard", now: float) -> dict[str, object]:
    beat = heard.heartbeat
    silent = beat.interval is not None and now - heard.time > _MISSED * beat.interval + 10
    times = {"heard": heard.time, "cursor": beat.cursor, "last_error_time": beat.last_error_time}
    return {
        "state": "silent" if silent else "failing" if beat.failing else "ended" if beat.interval is None else "ok",
        "clock_skew_seconds": beat.time - heard.time,
        **{name: getattr(beat, name) for name in ("version", "spooled_chunks", "spooled_bytes", "last_error")},
        **{name: None if epoch is None else datetime.fromtimestamp(epoch, UTC) for name, epoch in times.items()},
    }


def health(
    stage: Annotated[str, typer.Argument(help="broker, produce, simulate, intake, stream, or sink-NAME.")],
    config: ConfigOption = None,
) -> None:
    """Exit with 0 if the stage with this state_dir is at work, else with 1. For a container's health check."""
    settings = start(config, "health")
    if stage == "broker":
        with connected(settings, briefly=False) as cluster:
            cluster.topic_names()
        return
    if stage not in ("produce", "simulate", *STAGES):
        raise SetupError(f"there is no stage {stage!r}")
    try:
        age = time.time() - _pulse.file_of(settings.state_dir, stage).stat().st_mtime
    except OSError:
        raise CoretallyError(f"{stage} has not begun its work") from None
    if age > _PULSE_SECONDS:
        raise CoretallyError(f"{stage} has not been at work for {age:.0f} seconds")
