"""The head, as commands see it: something that runs a function there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, Protocol, TypeVar

from orchestrator.config.inventory import Inventory

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Head(Protocol):
    is_this_machine: bool

    def call(
        self, function: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        """Runs a module-level function of this package on the head.

        Arguments and the result cross as JSON, by their annotations. One argument may be an `Emit`.
        """


class ThisMachine:
    is_this_machine = True

    def call(
        self, function: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        return function(*args, **kwargs)


@contextmanager
def connect(inventory: Inventory, note: Callable[[str], None]) -> Iterator[Head]:
    """`note` hears of whatever had to be changed to get there."""
    yield ThisMachine()
