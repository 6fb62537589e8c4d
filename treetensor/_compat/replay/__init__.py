"""What a checkpoint needs to run its function again."""
