"""Getting a kernel's binary from the cache or the compiler: jobs, concurrency limits and progress."""
