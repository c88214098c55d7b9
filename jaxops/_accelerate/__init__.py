"""accelerate and explain: they move the lax ops of a traced function onto jaxops."""
