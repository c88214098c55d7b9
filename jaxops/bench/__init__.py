"""The benchmark: ``python -m jaxops.bench --help``."""
