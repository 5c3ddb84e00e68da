"""Read sets of images or texts, and compute the statistics that scores compare."""
