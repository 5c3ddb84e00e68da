"""What each rank of a training run does."""
