"""What a plate is, and the values that carry plates."""
