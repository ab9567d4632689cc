"""Reading the structure of an autograd graph, without touching the tensors that it has saved."""

from collections.abc import Callable, Iterator

from torch import Tensor
from torch.autograd.graph import Node

# What a loop does to a finished loss: the scaler's factor, or a division for accumulation.
_RESCALING = frozenset({"Mul", "Div", "ToCopy", "View", "Clone"})


def graph_nodes(tensor: Tensor, enter: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Yields each node of the graph behind `tensor`, going past those that `enter` accepts."""
    seen: set[Node] = set()
    pending: list[Node | None] = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if enter is None or enter(node):
                pending.extend(following for following, _ in node.next_functions)
            yield node


def operation(node: Node | None) -> str:
    """The forward operation's name: `Softmax` for a `SoftmaxBackward0`, and empty for None."""
    return node.name().partition("Backward")[0] if node is not None else ""


def operands(node: Node) -> list[Node]:
    """The nodes that produced those inputs of `node` that need a gradient."""
    return [source for source, _ in node.next_functions if source is not None]


def leaves(tensor: Tensor) -> list[Tensor]:
    """The parameters, and any other leaf tensors, that a backward pass from `tensor` reaches."""
    return [node.variable for node in graph_nodes(tensor) if hasattr(node, "variable")]


def rescalings(loss: Tensor) -> Iterator[Node]:
    """Yields the last nodes of `loss` that only rescale it, and then the node before them."""
    node = loss.grad_fn
    while node is not None:
        yield node
        sources = operands(node)
        node = sources[0] if operation(node) in _RESCALING and len(sources) == 1 else None
