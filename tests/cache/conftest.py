import pytest
from cache_fixtures import harness  # noqa: F401

from jitgemm import cli, settings
from jitgemm.backends.amd import discovery
from jitgemm.errors import ToolchainError


@pytest.fixture(scope="session")
def real_hipcc():
    try:
        return discovery.find_hipcc(settings.get_settings().hipcc)
    except ToolchainError as error:
        pytest.skip(str(error))


@pytest.fixture
def run_cli(capsys):
    """A function that runs `jitgemm ...` and returns its exit status and its combined stdout and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as raised:
            cli.main([str(argument) for argument in arguments])
        return raised.value.code, "".join(capsys.readouterr())

    return run_command
