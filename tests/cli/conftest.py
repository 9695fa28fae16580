from cli_fixtures import cli, make_warm_cache  # noqa: F401
