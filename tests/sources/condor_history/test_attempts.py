"""Any mix of a job's ads, in any order, bills each of its seconds once."""

import random

import pytest
from msgspec.structs import replace

from coretally._producers.condor_history.rows import row_of
from coretally._producers.publishing.pseudonyms import Pseudonyms
from coretally._schemas.raw.rows import Rows
from coretally._sinks.gratia.ledger.decide import Decider
from coretally._sinks.gratia.ledger.entries import State
from coretally._sinks.gratia.ledger.policy import policy_of
from coretally._sinks.gratia.settings import GratiaSettings
from coretally._streams.batch import BATCH
from coretally._streams.intake.routing import Arrival, route
from coretally._withdraw.subjects import narrowed, subject_of_entry, subject_of_record, subjects_in
from tests.support.condor import Job
from tests.support.meters import Meters, recalled, without_origins
from tests.support.pilots import chunks
from tests.support.samples import T0
from tests.support.tasks import topic


def message(*ads):
    rows = list(map(row_of, ads))
    return chunks(T0, [Rows(kind="condor-history", source="ap", rows=rows, lines=list(range(1, len(rows) + 1)))])[0]


def metered(*groups):
    return Meters(3, topic("ap"), now=T0 + 10**6).feed(*(message(*ads) for ads in groups))


def by_attempt(meters):
    records = sorted(meters.current, key=lambda record: int(record.attributes["attempt"]))
    return {int(record.attributes["attempt"]): record for record in records}


def walls(meters):
    return {number: record.wall_seconds for number, record in by_attempt(meters).items()}


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_and_order_of_ads_bills_every_second_once(seed):
    choose = random.Random(seed)
    for _ in range(25):
        count = choose.randint(1, 6)
        job = Job(7, [choose.choice([0, 3, 600, choose.randrange(5000)]) for _ in range(count)], choose.choice([0, 2]))
        final = job.history()
        if choose.random() < 0.2:  # as before HTCondor 9
            del final["LastRemoteWallClockTime"]
        # Each ad, and how many of the job's attempts had ended when it was written.
        known = [(job.epoch(n), n + 1) for n in range(count)] + [(job.running(n), n) for n in range(count)]
        known += [(job.idle(n), n + 1) for n in range(count - 1)] + [(final, count)]
        share = choose.random()
        ads = [each for each in known * 2 if choose.random() < share / 1.5]
        outcomes = []
        for _ in range(2):
            choose.shuffle(ads)
            meters, ended, waiting = metered(), 0, list(ads)
            while waiting:
                cut = choose.randint(1, 4)
                batch, waiting = waiting[:cut], waiting[cut:]
                meters.feed(message(*(ad for ad, _ in batch)))
                ended = max(ended, *(each for _, each in batch))
                due = sum(job.walls[:ended])
                assert due - job.early <= sum(walls(meters).values()) <= due
                assert sum(int(record.attributes.get("attempts", 1)) for record in meters.current) == ended
            assert (meters.rejects, meters.counts.conflicts) == ([], 0)
            assert recalled(meters, "condor-history") == without_origins(meters.current)
            of_the_version = {"revision": 0, "change": "", "origin": None, "supersedes": ()}
            outcomes.append({n: replace(r, **of_the_version) for n, r in by_attempt(meters).items()})
        assert outcomes[0] == outcomes[1]
        meters.feed(message(final))
        assert sum(walls(meters).values()) == sum(job.walls)
        assert sum(record.cpu_seconds or 0 for record in meters.current) == sum(wall // 10 for wall in job.walls)
        meters.feed(message(*map(job.epoch, range(count))))
        billed = [(r.start_time.timestamp(), r.wall_seconds, r.cpu_seconds) for r in by_attempt(meters).values()]
        assert billed == [(start, wall, wall // 10) for start, wall in zip(job.starts, job.walls, strict=True)]


def test_attempts_whose_epochs_are_gone_share_a_record_until_one_turns_up():
    job = Job(7, [100, 200, 400, 800])
    meters = metered([job.history()])
    assert walls(meters) == {2: 700, 3: 800}
    shared = by_attempt(meters)[2]
    assert (shared.attributes["attempts"], shared.attributes["basis"], shared.state) == ("3", "inferred", "Evicted")
    assert (shared.start_time.timestamp(), shared.end_time.timestamp()) == (job.starts[0], job.starts[3])
    meters.feed(message(job.epoch(1)))
    assert [(record.wall_seconds, record.change) for record in meters.records[2:]] == [
        (100, "created"),
        (200, "created"),
        (400, "corrected"),
    ]


class EmptyLedger:
    entry = amendment = site_of_probe = staticmethod(lambda _: None)


@pytest.mark.parametrize("epochs", [(0,), (1,), (2,), (1, 0), (0, 1, 2, 3), (3, 2, 1, 0)])
def test_gratia_is_not_charged_again_for_the_parts_of_a_shared_record(epochs):
    job = Job(7, [100, 200, 400, 800])
    meters = metered([job.history()], *([job.epoch(number)] for number in epochs))
    decider = Decider(EmptyLedger, policy_of(GratiaSettings(url="http://127.0.0.1:1/rmi")))
    for offset, record in enumerate(meters.records):
        decider.take(record, (0, offset), pytest.fail)
    for record in meters.records:
        decider.settle(record.record_id)
    sent = [entry.charge.core_seconds for entry in decider.page().entries if entry.state is State.QUEUED]
    assert sent == [2 * 700, 2 * 800]


def test_the_schedd_s_figure_corrects_the_shadow_s():
    job = Job(7, [600, 300], early=10)
    meters = metered([job.epoch(0)])
    assert walls(meters) == {0: 590}
    assert walls(meters.feed(message(job.epoch(1)))) == {0: 600, 1: 290}
    assert walls(meters.feed(message(job.history()))) == {0: 600, 1: 300}


def test_of_two_epochs_of_one_attempt_the_later_stands():
    first, second = Job(7, [600], early=3).epoch(0), Job(7, [600]).epoch(0)
    assert walls(metered([first], [second])) == walls(metered([second], [first])) == {0: 600}


def test_a_job_is_withdrawn_with_all_its_attempts():
    job = Job(7, [100, 200, 400])
    meters = metered([job.history()])
    [subject] = {subject_of_record(record.record_id) for record in meters.records}
    keys = [key for table in meters.tables for key in table.items() if key.startswith(b"uni:")]
    assert [subject_of_entry(key) for key in keys] == [subject] * 3
    [(_, share)] = route(Arrival(meters.topic, 0, T0 + 10**6, message(job.epoch(0), Job(8, [5]).history()), 1)).shares
    assert list(subjects_in(narrowed(BATCH.unpack(share), {subject}))) == [subject]


@pytest.mark.parametrize("accounts", [True, False])
@pytest.mark.parametrize("name", ["ProjectName", "AcctGroup"])
def test_pseudonyms_do_not_split_a_project_that_is_named_after_a_member(name, accounts):
    rows = [row_of(Job(7, [5], Owner=user, **{name: "ada"}).history()) for user in ("ada", "bob")]
    pseudonyms = Pseudonyms(b"key", None, accounts)
    hidden = pseudonyms(Rows(kind="condor-history", source="ap", rows=rows, lines=[1, 2])).rows
    project = pseudonyms.of("ada") if accounts else "ada"
    assert [(row["Owner"], row[name]) for row in hidden] == [(pseudonyms.of(user), project) for user in ("ada", "bob")]
