"""Gaussian diffusion with learned variance (Nichol and Dhariwal, 2021), as DiT uses it."""
