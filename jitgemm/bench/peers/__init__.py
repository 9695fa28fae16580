"""The other libraries that the benchmarks time, one module each.

A `prepare_*` function imports its library and converts the inputs to that library's layout, which is not timed. It
raises if the library is not installed or does not support the inputs.
"""
