"""The ops that make, take apart and sum phase factors."""
