"""The ops that build, decompose and sum complex phase factors."""
