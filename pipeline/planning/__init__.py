"""What is decided before a job starts: its trials, its costs, its downloads and how it will be computed."""
