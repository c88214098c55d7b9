"""Every sum over indices: its one description, the choice of a method, and the methods.

`problem` describes a sum, whether it came from a scatter, segments, bags or edges. `choice` picks a
method for it, and holds the thresholds. The methods are frozen configs, with a file for each
back end.
"""
