class WeightsError(ValueError):
    """Weights cannot be found or used. The message names the cause and the fix."""
