"""The `dit` command. Nothing here imports torch until a verb runs, so that `--help` is instant."""
