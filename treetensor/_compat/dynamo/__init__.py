"""What only torch.compile and torch.export need."""
