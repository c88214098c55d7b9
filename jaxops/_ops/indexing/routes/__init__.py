"""How the indexing primitives are computed, and when "auto" takes a kernel."""
