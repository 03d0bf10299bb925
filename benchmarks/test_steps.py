import pytest

from disen_ops.cli.host import keeping_freed_memory

from . import steps


@pytest.fixture(autouse=True)
def as_in_training():
    with keeping_freed_memory():
        yield


def test_dccf_step(race):
    race(steps.dccf_step())


@pytest.mark.long
def test_default_step(race):
    race(steps.default_step())


def test_disco_step(race):
    race(steps.disco_step())


def test_dccf_step_under_autocast(race):
    race(steps.dccf_step(paper_style=False, precision="bf16"), brief=True)


def test_disco_step_under_autocast(race):
    race(steps.disco_step(precision="bf16"), brief=True)


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "intents"), [(256, 1), (256, 6), (4096, 1), (4096, 6)])
def test_sweep_of_disco_steps(race, batch, intents):
    race(steps.disco_step(batch_size=batch, intents=intents))
