class WeightsError(ValueError):
    """Weights cannot be found or used. The message names the cause and the fix."""

    is_users_mistake = True


class NotFetched(WeightsError):
    """They are not cached, and could not be downloaded."""


class ComponentError(ValueError):
    """A component is missing, or cannot do what it is asked. The message names the cause and the fix."""

    is_users_mistake = True
