"""The ops that read and sum by index."""
