"""The layer in which a GPU kernel is written as the code of one thread."""
