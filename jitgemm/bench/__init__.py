"""The implementation of `jitgemm bench`."""
