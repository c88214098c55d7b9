"""Array-in, array-out maths that the XLA routes and the kernels share."""
