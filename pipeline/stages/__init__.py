"""A stage is a job that takes settings and writes one folder. Run again, it does only what is missing."""
