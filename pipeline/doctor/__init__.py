"""The checks of `dit doctor`. They run first on the local machine, and then on every rank of a real job."""
