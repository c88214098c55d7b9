"""What every op is built from: its record, its operands, its primitive and its lowering."""
