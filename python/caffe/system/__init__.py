"""Process-level services: files, signals, logging, parallelism, memory and the runtime settings."""
