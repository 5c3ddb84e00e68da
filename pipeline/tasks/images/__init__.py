"""A DiT on latent shards, with the VAE and FID."""
