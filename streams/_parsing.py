"""Turn a raw chunk of any source into a batch."""

from msgspec.structs import replace

from coretally.schemas._raw import Body, SacctBody, StartdAds
from coretally.streams._batch import Batch
from coretally.streams._pilots import inherit
from coretally.streams._pilots import parse as startd
from coretally.streams._slurm import parse as sacct


def filled(empty: Batch, body: Body, *, ledger: bool = True) -> Batch:
    """`empty` with all that the chunk holds. Raises BadDataError if the chunk as a whole cannot be used."""
    if isinstance(body, SacctBody):
        jobs = sacct.parse(body, empty.reporter, ledger=ledger)
        return replace(
            empty, runs=jobs.observations, unreadable=jobs.unreadable, steps=jobs.steps, non_final=jobs.non_final
        )
    assert empty.poll
    pool = startd.parse(body, empty.poll.time) if isinstance(body, StartdAds) else inherit.parse(body)
    return replace(
        empty,
        pool=pool.share,
        unreadable=pool.unreadable,
        steps=pool.steps,
        non_final=pool.non_final,
        duplicates=pool.duplicates,
    )
