"""Drop-ins whose argument checks and views run when a call is planned, so they add no overhead to a warm call."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from jitgemm.ops.operation import Operation
from jitgemm.runtime.guards import Arguments, BoundCall
from jitgemm.runtime.plan_cache import Options
from jitgemm.runtime.shared_plans import SharedPlan
from jitgemm.tensors import views
from jitgemm.tensors.devices import DeviceContext


class AdaptedOperation:
    """`operation` on the result of `adapt_arguments`. Pass `planner` and this object to `run_cached_plan`.

    `adapt_arguments` takes and returns the operation's arguments, in the same order. It validates their metadata, and
    may replace a tensor with a copy or with a view of all its elements.
    """

    def __init__(self, operation: Operation, adapt_arguments: Callable[..., Arguments]) -> None:
        self.operation, self.adapt_arguments = operation, adapt_arguments
        self.planner = partial(_plan_adapted_call, operation, adapt_arguments)

    def requires_dispatcher(self, arguments: Arguments) -> bool:
        return self.operation.requires_dispatcher(arguments)

    def call_custom_op(self, arguments: Arguments, options: Options) -> Any:
        return self.operation.call_custom_op(self.adapt_arguments(*arguments), options)

    def run_instrumented(self, arguments: Arguments, options: Options) -> Any:
        return self.operation.run_instrumented(self.adapt_arguments(*arguments), options)


def _plan_adapted_call(
    operation: Operation,
    adapt_arguments: Callable[..., Arguments],
    device_context: DeviceContext | None,
    arguments: Arguments,
    *options: Any,
) -> BoundCall:
    adapted_arguments = adapt_arguments(*arguments)
    call = operation.planner(device_context, adapted_arguments, *options)
    if isinstance(call, SharedPlan) and views.are_views_of(arguments, adapted_arguments):
        # The launch needs only addresses, which the views share with the original tensors.
        configure = call.configure
        return replace(call, configure=lambda arguments: configure(adapt_arguments(*arguments)))
    return lambda *arguments: call(*adapt_arguments(*arguments))
