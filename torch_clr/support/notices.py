"""The one warning category of the package, and the error that knows which arguments it names."""

from collections.abc import Callable
from string import Formatter


class FitWarning(UserWarning):
    """A result was returned, but a solve did not converge, a target was missed or a fallback was taken."""


class ArgumentError(ValueError):
    """An error that names arguments, which the command line spells as its flags.

    Each field of `template` is one of the `values`, or else the name of an argument. Users' text goes in the values.

    Examples
    --------
    >>> error = ArgumentError("{max_terms} must be below {most:,}", most=1000)
    >>> str(error), error.arguments, error.spelled(str.upper)
    ('max_terms must be below 1,000', ('max_terms',), 'MAX_TERMS must be below 1,000')
    """

    def __init__(self, template: str, /, **values: object) -> None:
        super().__init__(template)
        self.values = values

    @property
    def arguments(self) -> tuple[str, ...]:
        return tuple(name for _, name, _, _ in Formatter().parse(self.args[0]) if name and name not in self.values)

    def spelled(self, spell: Callable[[str], str]) -> str:
        return str(self.args[0]).format(**self.values, **{name: spell(name) for name in self.arguments})

    def __str__(self) -> str:
        return self.spelled(str)
