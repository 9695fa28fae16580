"""Compiles one control-flow path of a pure integer function into straight-line Python.

The function runs once on `SymbolicInt` values. Each arithmetic operation becomes a statement, and each comparison a
guard on its outcome. For any inputs that pass the guards, the compiled function returns what the original would.
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

CompiledPath = Callable[..., Any]  # takes the integer inputs; returns None if a guard fails

_VARIABLE_PATTERN = re.compile(r"\bv\d+\b")
_COMMUTATIVE_SYMBOLS = ("+", "*", "&", "|")
_RIGHT_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1, "<<": 0, ">>": 0, "|": 0}


def trace_path(function: Callable[..., Any], inputs: Sequence[int]) -> CompiledPath:
    """Compile the path that `function(*inputs)` takes. Its result consists of tuples, integers and constants."""
    trace = _Trace()
    parameters = [SymbolicInt(trace, f"v{index}", value) for index, value in enumerate(inputs)]
    signature = ", ".join(parameter.source for parameter in parameters)
    trace.variable_count = len(inputs)
    result = trace.format_result(function(*parameters))

    lines, used_names = [f"return {result}"], set(_VARIABLE_PATTERN.findall(result))
    for name, expression in reversed(trace.statements):  # dead code elimination
        if name is None or name in used_names:
            lines.append(f"{name} = {expression}" if name else f"if {expression}: return None")
            used_names.update(_VARIABLE_PATTERN.findall(expression))
    body = "\n    ".join(reversed(lines))
    exec(compile(f"def run_path({signature}):\n    {body}", "<jitgemm traced path>", "exec"), trace.constants)
    return trace.constants.pop("run_path")


class _Trace:
    def __init__(self) -> None:
        self.statements: list[tuple[str | None, str]] = []  # (variable, expression) or (None, failure condition)
        self.constants: dict[str, Any] = {"make_tuple": tuple.__new__}
        self.variable_count = 0
        self._variables: dict[str, SymbolicInt] = {}  # by expression, for common subexpression elimination
        self._conditions: set[str] = set()

    def add_assignment(self, expression: str, value: int) -> "SymbolicInt":
        if expression not in self._variables:
            self._variables[expression] = SymbolicInt(self, f"v{self.variable_count}", value)
            self.statements.append((f"v{self.variable_count}", expression))
            self.variable_count += 1
        return self._variables[expression]

    def add_guard(self, failure_condition: str) -> None:
        if failure_condition not in self._conditions:
            self._conditions.add(failure_condition)
            self.statements.append((None, failure_condition))

    def format_result(self, value: Any) -> str:
        if _is_variable(value):
            return value.source
        if not _contains_variable(value):
            return self._add_constant(_get_concrete_value(value))
        items = f"({''.join(f'{self.format_result(item)}, ' for item in value)})"
        return items if type(value) is tuple else f"make_tuple({self._add_constant(type(value))}, {items})"

    def _add_constant(self, value: Any) -> str:
        if type(value) is int:
            return repr(value)
        self.constants[name := f"constant_{len(self.constants)}"] = value
        return name


def _make_arithmetic(symbol: str, function: Callable[[int, int], int]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the method of a binary operator and its reflected method."""

    def apply_operator(left: Any, right: Any) -> Any:
        if not isinstance(left, (int, SymbolicInt)) or not isinstance(right, (int, SymbolicInt)):
            return NotImplemented
        value = function(_get_concrete_value(left), _get_concrete_value(right))
        if symbol in _COMMUTATIVE_SYMBOLS and _get_definition_index(left) < _get_definition_index(right):
            left, right = right, left
        if not _is_variable(right):
            constant = _get_concrete_value(right)
            if not _is_variable(left) or (symbol, constant) in (("*", 0), ("%", 1)):
                return value
            if _RIGHT_IDENTITIES.get(symbol) == constant:
                return left
        trace = (left if _is_variable(left) else right).trace
        return trace.add_assignment(f"{_format_operand(left)} {symbol} {_format_operand(right)}", value)

    return apply_operator, lambda right, left: apply_operator(left, right)


def _make_comparison(symbol: str, negated_symbol: str, function: Callable[[int, int], bool]) -> Callable[..., Any]:
    def compare_operands(left: "SymbolicInt", right: Any) -> Any:
        if isinstance(right, float):
            raise TypeError("a symbolic integer cannot be compared with a float")
        if not isinstance(right, (int, SymbolicInt)):
            return NotImplemented
        outcome = function(left.value, _get_concrete_value(right))
        operands = _format_operand(left), _format_operand(right)
        if operands[0] != operands[1] and (_is_variable(left) or _is_variable(right)):
            failure_symbol = negated_symbol if outcome else symbol
            left.trace.add_guard(f" {failure_symbol} ".join(operands))
            if failure_symbol == "!=":  # the operands are equal after this guard, so the older replaces the newer
                operand_values: list[Any] = [left, right]
                older, newer = sorted(operand_values, key=_get_definition_index)
                newer.source = older.source if _is_variable(older) else None
        return outcome

    return compare_operands


class SymbolicInt:
    """An integer that records its use. It does not subclass `int`, so an unrecorded use raises TypeError."""

    __slots__ = ("source", "trace", "value")

    def __init__(self, trace: _Trace, source: str, value: int) -> None:
        self.trace, self.value = trace, value
        self.source: Any = source  # the variable's name, or None once a guard has fixed the value

    __add__, __radd__ = _make_arithmetic("+", operator.add)
    __sub__, __rsub__ = _make_arithmetic("-", operator.sub)
    __mul__, __rmul__ = _make_arithmetic("*", operator.mul)
    __floordiv__, __rfloordiv__ = _make_arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _make_arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _make_arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _make_arithmetic(">>", operator.rshift)
    __and__, __rand__ = _make_arithmetic("&", operator.and_)
    __or__, __ror__ = _make_arithmetic("|", operator.or_)

    __eq__ = _make_comparison("==", "!=", operator.eq)
    __ne__ = _make_comparison("!=", "==", operator.ne)
    __lt__ = _make_comparison("<", ">=", operator.lt)
    __le__ = _make_comparison("<=", ">", operator.le)
    __gt__ = _make_comparison(">", "<=", operator.gt)
    __ge__ = _make_comparison(">=", "<", operator.ge)
    __hash__ = None  # type: ignore[assignment]  # a memoized function must not retain a symbolic value

    def __neg__(self) -> Any:
        return self._apply_unary("-{}", -self.value)

    def bit_length(self) -> Any:
        return self._apply_unary("{}.bit_length()", self.value.bit_length())

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Specialize the path to this value."""
        operator.eq(self, self.value)
        return self.value

    def __format__(self, specification: str) -> str:
        return format(operator.index(self), specification)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return f"SymbolicInt({self.source})"

    def _apply_unary(self, template: str, value: int) -> Any:
        return self.trace.add_assignment(template.format(self.source), value) if self.source else value


def _is_variable(value: Any) -> bool:
    return type(value) is SymbolicInt and value.source is not None


def _contains_variable(value: Any) -> bool:
    return any(map(_contains_variable, value)) if isinstance(value, tuple) else _is_variable(value)


def _get_concrete_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_get_concrete_value, value))
    if isinstance(value, (list, dict, set)):
        raise TypeError(f"a traced result cannot contain a {type(value).__name__}")
    return value.value if type(value) is SymbolicInt else value


def _get_definition_index(value: Any) -> int:
    """Return a variable's index in the trace, or -1 for a constant."""
    return int(value.source[1:]) if _is_variable(value) else -1


def _format_operand(value: Any) -> str:
    return value.source if _is_variable(value) else f"({int(_get_concrete_value(value))})"
