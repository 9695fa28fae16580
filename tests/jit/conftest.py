from cache_fixtures import harness  # noqa: F401
