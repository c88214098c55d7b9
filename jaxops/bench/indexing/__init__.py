"""The benchmark of the indexing ops: their tasks, the named cases and the sweep."""
