import logging

import pytest
from engine_environment import import_harness

import jitgemm

_HARNESS = import_harness()  # before a test module imports the engine


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    _HARNESS.start_engine(tmp_path_factory.mktemp("distributed") / "store")
    return _HARNESS


@pytest.fixture(autouse=True)
def reset_batch_invariance():
    """The plugins enable the mode for the rest of the process."""
    yield
    jitgemm.configure(batch_invariant=False)


@pytest.fixture
def plugin_log(harness, caplog, monkeypatch):
    """The plugin's log records, at the level and through the logger that the engine configures."""
    logger = logging.getLogger(harness.LOGGER_NAME)
    monkeypatch.setattr(logger, "handlers", [handler := type(caplog.handler)()])
    with caplog.at_level(logging.INFO, harness.LOGGER_NAME):
        yield handler.records
