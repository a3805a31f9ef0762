"""The watcher for each kind of source that is followed by its changes."""

import threading

from coretally._config import Settings
from coretally.producers._changes import Watcher
from coretally.producers._cumulus import CumulusWatcher
from coretally.producers._digits import DigitsWatcher
from coretally.producers._tes.watcher import TesWatcher


def watcher_of(settings: Settings, name: str, stop: threading.Event) -> Watcher:
    if name in settings.tes:
        return TesWatcher(name, settings.tes[name], settings.rules.tags(), stop)
    if name in settings.digits:
        return DigitsWatcher(name, settings.digits[name])
    return CumulusWatcher(name, settings.cumulus[name], stop)
