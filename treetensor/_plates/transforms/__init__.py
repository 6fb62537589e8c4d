"""Run a whole function over plates: mapped, looped or on broadcast tensors."""
