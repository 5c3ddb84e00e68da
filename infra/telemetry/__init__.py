"""Progress for people and metrics for programs."""
