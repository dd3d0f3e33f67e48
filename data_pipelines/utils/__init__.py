"""General utilities: paths, atomic writes, locks, hashing, prefetching and progress bars."""
