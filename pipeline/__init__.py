"""The stages, their settings and formats, and the command line."""
