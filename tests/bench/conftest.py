from cli_fixtures import cli  # noqa: F401
