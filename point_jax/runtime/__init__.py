"""The execution environment: devices, other processes, caches, the hub and class registries."""
