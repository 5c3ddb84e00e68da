"""From sets of images to the statistics that scores compare."""
