"""The one warning category of the package."""


class FitWarning(UserWarning):
    """A result was returned, but a solve did not converge, a target was missed or a fallback was taken."""
