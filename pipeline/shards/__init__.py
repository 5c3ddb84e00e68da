"""Webdataset shards: writing them in pieces, and reading them in order or by index."""
