"""Bounds the time and the memory of a chat template, which is a program that any model may bring.

Jinja's sandbox has no such bounds. So the parsed template is changed to pass each loop's items, and each
value that it assigns, through a filter that counts them.
"""

from collections.abc import Sized
from typing import Any

from jinja2 import Environment, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

# These are not identifiers, so that no template can name them.
_BUDGET = "steps left"
_COUNT_ITEMS = "count items"
_CHECK_SIZE = "check size"

_STEPS = 1_000_000
_STEPS_FOR_EACH_PAIR_OF_TURNS = 10  # some templates look through all turns at each turn
_LARGEST_VALUE = 2**26  # characters or items: four times the largest record
_LARGEST_NUMBER = 2**12  # bits


class LimitError(Exception):
    """The template has passed a bound."""


def bound_operators(sandbox: SandboxedEnvironment) -> None:
    """Give a sandbox the filters that `with_limits` uses, and operators that refuse a huge result."""
    sandbox.filters |= {_COUNT_ITEMS: _count_items, _CHECK_SIZE: _check_size}
    sandbox.intercepted_binops = frozenset(["*", "**"])
    sandbox.binop_table |= {"*": _multiply, "**": _power}


def with_limits(tree: nodes.Template) -> nodes.Template:
    """Change a parsed template to keep to the bounds. Each rendering must be given a `budget`."""
    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Assign))):
        if isinstance(node, nodes.For):
            node.iter = _through(_COUNT_ITEMS, node.iter, tree.environment)
        if isinstance(node, nodes.Assign):
            node.node = _through(_CHECK_SIZE, node.node, tree.environment)
        if isinstance(node, nodes.Macro) or (isinstance(node, nodes.For) and node.recursive):
            # These can repeat by calling themselves.
            one_step = _through(_COUNT_ITEMS, nodes.Const("1"), tree.environment)
            node.body.insert(0, nodes.ExprStmt(one_step))
    tree.set_lineno(1)  # of the new nodes, which have none
    return tree


def budget(turns: int) -> dict[str, list[int]]:
    """Return the variable that counts down the steps left to one rendering of a chat of `turns` turns.

    The count is in a list, so that a filter can change it.
    """
    return {_BUDGET: [_STEPS + _STEPS_FOR_EACH_PAIR_OF_TURNS * turns**2]}


def check_length(length: int) -> None:
    """Raise a LimitError if a text or a list of this length is too large for a template to make."""
    if length > _LARGEST_VALUE:
        raise LimitError(f"makes a text or a list that is longer than {_LARGEST_VALUE:,}")


def _through(name: str, value: nodes.Node, environment: Environment | None) -> nodes.Filter:
    """Return the syntax node for `value | name`, which passes a value through a filter."""
    return nodes.Filter(value, name, [], [], None, None, environment=environment)


@pass_context
def _count_items(context: Context, items: Any) -> Any:
    """Charge a step of the rendering's budget for each item that a loop will take, and return the items.

    This Jinja filter is put on every loop of a chat template, so that a model's template cannot run forever.
    """
    items = items if isinstance(items, Sized) else list(items)
    steps_left = context[_BUDGET]
    steps_left[0] -= len(items)
    if steps_left[0] < 0:
        raise LimitError(f"loops more than {_STEPS:,} times")
    return items


def _check_size(value: Any) -> Any:
    """Return a value that a template assigns, unless it is too large."""
    if isinstance(value, str | list | tuple):
        check_length(len(value))
    return value


def _multiply(left: Any, right: Any) -> Any:
    """Compute a template's `left * right`, unless the number or the repeated text would be too large."""
    if isinstance(left, int) and isinstance(right, int):
        _check_bits(left.bit_length() + right.bit_length())
    for repeated, times in (left, right), (right, left):
        if isinstance(repeated, Sized) and isinstance(times, int):
            check_length(len(repeated) * times)
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    """Compute a template's `base ** exponent`, unless the number would be too large."""
    if isinstance(base, int) and isinstance(exponent, int):
        _check_bits(base.bit_length() * exponent)
    return base**exponent


def _check_bits(bits: int) -> None:
    """Raise a LimitError if a number of this many bits is too large for a template to make."""
    if bits > _LARGEST_NUMBER:
        raise LimitError(f"makes a number of more than {_LARGEST_NUMBER:,} bits")
