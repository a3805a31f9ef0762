"""`rules`: compare the settings' rules with those in force, and replace them."""

import difflib
from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer

from coretally._cli.common import ConfigOption, connected, start
from coretally._cli.output import printable, say
from coretally.schemas._rules import Rules


def rules(
    apply: Annotated[bool, typer.Option("--apply", help="Put the settings' rules in force.")] = False,
    config: ConfigOption = None,
) -> None:
    """Show how the rules in the settings differ from those in force. Records that exist do not change."""
    from coretally._kafka.ledger import open_ledger
    from coretally._kafka.rules import put_in_force, stored_rules

    settings = start(config, "rules")
    wanted = settings.rules.stored()
    with connected(settings, briefly=True) as cluster:
        generation = open_ledger(cluster).generation
        if wanted.digest() == generation.rules.digest:
            say("the rules in the settings are in force")
            return
        before = stored_rules(cluster, generation.rules.digest)
        for line in difflib.unified_diff(_lines(before), _lines(wanted), "in force", "settings", n=0, lineterm=""):
            if not line.startswith("@@"):
                print(printable(line))
        if not apply:
            say("they differ; --apply puts the settings' rules in force")
            raise typer.Exit(1)
        put_in_force(cluster, generation, wanted)
    say("these rules now apply to all raw data that intake has yet to read")
    if tags := sorted(wanted.tags() - before.tags()):
        say(
            f"Now restart each producer of a TES server: it publishes {printable(', '.join(tags))} only if its "
            "settings named that tag when it started, and a task that ends without it is not read again."
        )


def _lines(rules: Rules) -> list[str]:
    return list(_flattened("rules", msgspec.json.decode(rules.text())))


def _flattened(name: str, value: object) -> Iterator[str]:
    """A line for each value that is not a default, and so for each user of a map file."""
    if isinstance(value, list) and name in ("rules.map", "rules.workflows"):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(f"{name}.{key}", inner)
    else:
        yield f"{name} = {msgspec.json.encode(value).decode()}"
