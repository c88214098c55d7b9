"""The machinery that all ops share: operand checks, primitive registration, lowering, sharding."""
