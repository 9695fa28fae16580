"""`preshuffle_weight`, and the planning and dispatch of calls with its result."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from jitgemm.jit.progress import logger
from jitgemm.runtime.guards import Arguments, BoundCall
from jitgemm.targets import get_target
from jitgemm.tensors import torch_internals
from jitgemm.tensors.devices import get_device_context
from jitgemm.tensors.formats import FP8_DTYPES, QUANTIZE_HINT, check_not_freed, check_tensor
from jitgemm.tensors.preshuffle import (
    OPERATOR_HANDLERS,
    PARTIAL_VIEW_REASON,
    AddressableWeight,
    PlainWeightRequired,
    PreshuffledWeight,
    has_address,
    unshuffle_if_preshuffled,
)

_WEIGHT_PARAMETERS = ("w", "w_gate_up", "w_down")  # in every custom op, they directly follow x
_addressable_weights = WeakIdKeyDictionary()  # by blocks


def preshuffle_weight(w: Tensor) -> Tensor:
    """Return the FP8 weight `w`, of [N, K] or [G, N, K], in the fastest layout for its device.

    On an AMD GPU the result is a copy that has `w`'s shape and values and carries its layout. Every operation that
    takes `w` accepts it, and its `unshuffle()` returns a plain copy. On any other device the result is `w`.
    """
    check_tensor("w", w, FP8_DTYPES, QUANTIZE_HINT)
    if w.dim() not in (2, 3):
        raise ValueError(f"w must be [N, K] or [G, N, K], but it is {list(w.shape)}")
    check_not_freed(w=w)
    if w.is_meta or not w.numel():
        return w
    device_context = get_device_context(w.device)
    if device_context is None or not get_target(device_context.gpu_spec.target).has_preshuffled_layout:
        return unshuffle_if_preshuffled(w)
    if isinstance(w, PreshuffledWeight) and w.has_whole_matrices():
        return w
    return PreshuffledWeight.from_plain(unshuffle_if_preshuffled(w))


def add_unshuffle_fallback(planner: Callable[..., BoundCall]) -> Callable[..., BoundCall]:
    """If no kernel can read a preshuffled weight, make the planner's call run on a plain copy of it.

    The planner has a parameter `arguments`.
    """
    index = list(inspect.signature(planner).parameters).index("arguments")

    @functools.wraps(planner)
    def plan_with_fallback(*values: Any) -> BoundCall:
        try:
            return planner(*values)
        except PlainWeightRequired as reason:
            _warn_unshuffle(str(reason))
        call = planner(*values[:index], _unshuffle_arguments(values[index]), *values[index + 1 :])
        return lambda *arguments: call(*_unshuffle_arguments(arguments))

    return plan_with_fallback


def define_preshuffled_op(
    op: Any, schema: str, kernel: Callable[..., Any], fake_kernel: Callable[..., Any], define_op: Callable[..., Any]
) -> None:
    """Define `<op>_preshuffled`, which `op` calls if a weight is preshuffled.

    A compiled graph holds only plain tensors. So each weight of this op is the blocks, and its plain shape precedes
    the other arguments; the shape of a weight that is not preshuffled is None.
    """
    names = [name for name in _WEIGHT_PARAMETERS if f"Tensor {name}," in schema]
    if not (weight_count := len(names)):
        return

    def restore_inputs(inputs: tuple[Any, ...], make_weight: Callable[[Tensor, list[int]], Tensor]) -> list[Any]:
        values = list(inputs[weight_count:])
        for index, shape in enumerate(inputs[:weight_count], 1):
            values[index] = values[index] if shape is None else make_weight(values[index], shape)
        return values

    preshuffled_op = define_op(
        f"{op.name().partition('::')[2]}_preshuffled",
        f"({''.join(f'SymInt[]? {name}_shape, ' for name in names)}{schema.removeprefix('(')}",
        lambda *inputs: kernel(*restore_inputs(inputs, _get_addressable_weight)),
        lambda *inputs: fake_kernel(*restore_inputs(inputs, Tensor.new_empty)),
    )

    def run_or_dispatch(*inputs: Any, **keywords: Any) -> Any:
        """Like `op`, a warm call from a compiled graph bypasses the dispatcher."""
        if is_dynamo_compiling():
            return preshuffled_op(*inputs, **keywords)
        weights = inputs[weight_count + 1 : 2 * weight_count + 1]
        if keywords or torch_internals.get_dispatch_mode_count() or not all(map(has_address, weights)):
            return dispatch(*inputs, **keywords)
        return op(*restore_inputs(inputs, _get_addressable_weight))

    dispatch = torch_internals.replace_op_call(preshuffled_op, run_or_dispatch)

    def call_preshuffled_op(_: Any, *inputs: Any) -> Any:
        shapes: list[torch.Size | None] = [None] * weight_count
        values = list(inputs)
        for index, weight in enumerate(inputs[1 : 1 + weight_count], 1):
            if isinstance(weight, PreshuffledWeight) and weight.has_whole_matrices():
                shapes[index - 1], values[index] = weight.shape, weight.get_spanned_blocks()[0]
            elif isinstance(weight, PreshuffledWeight):
                _warn_unshuffle(PARTIAL_VIEW_REASON)
        return dispatch(*shapes, *_unshuffle_arguments(tuple(values)))

    OPERATOR_HANDLERS[op] = call_preshuffled_op


def _get_addressable_weight(blocks: Tensor, shape: list[int]) -> Tensor:
    """Cached, because constructing it takes as long as a warm call."""
    state = blocks.data_ptr(), blocks.dtype, *shape
    cached_state, weight = _addressable_weights.get(blocks, (None, None))
    if cached_state != state or not blocks.is_contiguous():
        # `detach` returns another object, so the value does not keep its key alive.
        weight = AddressableWeight(blocks.detach().contiguous(), shape[-2:], shape)
        _addressable_weights[blocks] = state, weight
    return weight


def _unshuffle_arguments(arguments: Arguments) -> Arguments:
    return tuple(map(unshuffle_if_preshuffled, arguments))


@functools.cache
def _warn_unshuffle(reason: str) -> None:
    logger.warning(
        "jitgemm: a preshuffled weight is copied to the plain layout at every call, because %s. "
        "Keep weight.unshuffle() instead",
        reason,
    )
