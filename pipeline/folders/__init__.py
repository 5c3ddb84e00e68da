"""The folders through which stages meet: how one is written, its manifest, and the weights in it."""
