"""Many trials from one file. Nothing here imports torch, so a dry run answers at once."""
