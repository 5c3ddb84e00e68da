"""What `dit doctor` checks: first where it is typed, and then on every rank of a real job."""
