"""File formats and caches that several commands use: hashes, journals, output directories, features and text lists."""
