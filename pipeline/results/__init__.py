"""Where runs stand and what they scored, read from their folders. Nothing here imports torch."""
