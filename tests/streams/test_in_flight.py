from coretally._streams.intake.in_flight import ALONE, SHARED, Bounds, InFlightLimit


def room(allowance):
    return next(taken for taken in range(100_000) if not allowance.admits(taken))


def round_trip(allowance, seconds, wants_more=True):
    allowance.sent(room(allowance), {0: 5}, 100)
    allowance.metered({0: 6}, 100 + seconds, wants_more=wants_more)
    return room(allowance)


def test_rows_count_until_every_partition_has_passed_them():
    allowance = InFlightLimit()
    allowance.sent(room(allowance), {0: 5, 1: 9}, 0)
    for positions in ({}, {0: 6}, {0: 6, 1: 9}):
        allowance.metered(positions, 1, wants_more=True)
        assert not allowance.admits()
    allowance.metered({0: 6, 1: 10}, 1, wants_more=True)
    assert (allowance.admits(), allowance.unmetered) == (True, 0)


def test_it_follows_the_meters_within_its_bounds():
    allowance = InFlightLimit()
    allowance.keep_within(Bounds(least=3, most=20, prompt_seconds=10))
    assert [round_trip(allowance, 10) for _ in range(4)] == [6, 12, 20, 20]
    assert [round_trip(allowance, 11) for _ in range(4)] == [10, 5, 3, 3]


def test_an_only_site_has_more_room_until_another_comes():
    shared, alone = InFlightLimit(), InFlightLimit()
    at_first = room(shared)
    alone.keep_within(ALONE)
    assert room(alone) >= max(round_trip(shared, 0) for _ in range(10)) > at_first
    slow = SHARED.prompt_seconds + 1
    assert room(shared) > round_trip(shared, slow)
    assert [round_trip(alone, seconds) for seconds in (slow, 7, 7, 7, slow)] == [64_000, 32_000, 16_000, 16_000, 32_000]
    alone.keep_within(SHARED)
    assert room(alone) == at_first


def test_a_source_that_has_caught_up_starts_small_again():
    allowance = InFlightLimit()
    first = room(allowance)
    assert [round_trip(allowance, 0, more) for more in (True, True, False)] == [2 * first, 4 * first, first]
