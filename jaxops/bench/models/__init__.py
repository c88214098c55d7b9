"""Whole steps of models, timed with and without `accelerate`.

Most are built on other libraries. Each imports its library only when its case is run.
"""
