"""How a function declares its parameters and its price."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from steppe.errors import Invalid
from steppe.hcl.limits import EXPRESSION_STEPS, Budget, LimitExceeded, check_text_length
from steppe.hcl.values import Value, normalized

F = TypeVar("F", bound=Callable[..., Value])
Parameter = Callable[[Value], Any]


def anything(value: Value) -> Value:
    return value


class Function(NamedTuple):
    """`rest` converts any further arguments. A call pays `price` steps, and `rate` times its arguments' size."""

    run: Callable[..., Value]
    parameters: tuple[Parameter, ...]
    rest: Parameter | None = None
    price: int = 2 * EXPRESSION_STEPS
    rate: int = 1

    def call(self, arguments: list[Value], budget: Budget) -> Value:
        wanted = len(self.parameters)
        if len(arguments) < wanted or (len(arguments) > wanted and self.rest is None):
            raise Invalid(f"it takes {'at least ' if self.rest else ''}{wanted} argument(s), not {len(arguments)}")
        budget.spend(self.price)
        budget.check_time()
        for argument in arguments:
            budget.weigh(argument, rate=self.rate)
        result = self.run(*(self._converted(position, argument) for position, argument in enumerate(arguments)))
        budget.weigh(result)
        if isinstance(result, str):
            check_text_length(len(result))
            return normalized(result)
        return result

    def _converted(self, position: int, argument: Value) -> Any:
        convert = self.parameters[position] if position < len(self.parameters) else self.rest or anything
        try:
            return convert(argument)
        except LimitExceeded:
            raise
        except Invalid as error:
            raise Invalid(f"for argument {position + 1}, {error}") from None


class Library(dict[str, Function]):
    def define(self, name: str, *parameters: Parameter, **options: Any) -> Callable[[F], F]:
        def register(run: F) -> F:
            self[name] = Function(run, parameters, **options)
            return run

        return register
