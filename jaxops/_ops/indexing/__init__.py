"""The ops that gather, scatter and reduce by index."""
