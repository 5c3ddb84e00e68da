"""Networks, as plain modules that know nothing of the engine that trains them."""
