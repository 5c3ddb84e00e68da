"""What each rank of `dit sample` does, for images and for text."""
