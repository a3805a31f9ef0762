"""Every built-in source passes the checks that `coretally.plugins.testing` gives to plug-ins."""

import pytest

from coretally._producers.base import Source
from coretally._producers.registry import SOURCES
from coretally._runtime.errors import SetupError
from coretally._streams.registry import ACCOUNTING
from coretally.plugins.testing import SourceContract
from tests.sources.samples import SAMPLES
from tests.support.meters import recalled, without_origins
from tests.support.toys import toys_installed


@pytest.fixture(scope="module", autouse=True)
def toys():
    with toys_installed():
        yield


class TestEverySource(SourceContract):
    @pytest.fixture(params=SAMPLES)
    def sample(self, request, tmp_path, monkeypatch):
        self.kind = request.param
        with SAMPLES[self.kind](tmp_path, monkeypatch) as sample:
            yield sample

    def test_the_table_gives_the_records_of_runs_and_tasks_again(self, site):
        meters = site.metered(site.poll())
        billed = [record for record in meters.current if record.kind != "pilot"]
        assert recalled(meters, site.kind, site.settings.rules.stored()) == without_origins(billed)


def test_every_registered_source_has_a_sample_here_and_both_of_its_sides():
    assert set(SOURCES) == set(ACCOUNTING) == set(SAMPLES)


def test_an_unknown_kind_is_not_taken_for_a_known_one():
    with pytest.raises(SetupError, match="there is no source 'nqs'; choose from slurm, htcondor"):
        SOURCES["nqs"]


def test_a_source_cannot_leave_out_its_pseudonyms():
    class Careless(Source):
        collector = check = None

    with pytest.raises(TypeError, match="pseudonymise"):
        Careless()
