"""The on-disk store of binaries and tuning records, and its bundles. docs/cache.md specifies the format."""
