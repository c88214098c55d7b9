"""The normal form that lets one pattern match the many ways to write a sum of gathered rows.

`terms.py` defines it, `forms.py` reads it from a jaxpr, and `plans.py` picks a primitive for each
term. The patterns that use it are in `patterns/sums.py` and `patterns/extremes.py`.
"""
