"""Plaid: the variational bound of a diffusion on unit vectors, under a schedule that lowers its variance."""
