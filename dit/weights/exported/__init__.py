"""The code that is copied into exports. It runs without this package, so it may import nothing of ours."""
