"""Flow matching: x_s = (1 - s) eps + s x_0 runs straight from noise at s = 0 to the data at s = 1."""
