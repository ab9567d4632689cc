"""Reads from a loss's autograd graph what it compares: which predictions, with which targets."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.autograd.graph import Node

from autopilot._torch import private
from autopilot._torch.graph import graph_nodes, operation

# The loss ends where a layer begins. What lies deeper, such as attention or a gate, is the model's.
LAYERS = ("Addmm", "Mm", "Bmm", "Baddbmm", "Convolution", "Embedding", "Native", "Cudnn", "Mkldnn")
REGRESSIONS = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_REARRANGING = (
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "T", "Transpose"),
    *("Permute", "ToCopy", "Clone", "Alias", "Slice", "Select", "Index"),
)


@dataclass(frozen=True, slots=True)
class Term:
    """One of torch's losses with a target."""

    targets: Tensor
    classes: int  # 0 for a regression
    ignored: int | None  # the target that stands for none
    output: int | None  # the index of the model's output that it reads, from its first position on


def loss_nodes(loss: Tensor) -> Iterator[Node]:
    """The operations of the loss, as far back as the nearest layers."""
    return graph_nodes(loss, enter=lambda node: not operation(node).startswith(LAYERS))


def source_of(node: Node) -> Node | None:
    """The operation whose values, perhaps rearranged, are the first input of `node`."""
    source = node.next_functions[0][0]
    while source is not None and operation(source) in _REARRANGING:
        source = source.next_functions[0][0]
    return source


def classes_of(node: Node) -> int:
    """The number of classes in an `nll_loss`."""
    shape = private.output_shape(*node.next_functions[0])
    return shape[1 if shape[1:] else 0]


def terms_of(loss: Tensor, outputs: dict[tuple[Node, int], int] | None = None) -> list[Term]:
    """Call it before `backward`. `outputs` numbers the model's, by their node and place in it."""
    terms = []
    for node in loss_nodes(loss):
        name = operation(node)
        if name.startswith("NllLoss"):
            classes = classes_of(node)
        elif name.startswith("BinaryCrossEntropy") or name in REGRESSIONS:
            classes = 0 if name in REGRESSIONS else 2
        else:
            continue
        if (targets := private.saved_target(node)) is not None:
            ignored = private.saved_number(node, "ignore_index")
            terms.append(Term(targets.detach(), classes, ignored, _output(node, outputs or {})))
    return terms


def _output(node: Node, outputs: dict[tuple[Node, int], int]) -> int | None:
    while True:
        source, place = node.next_functions[0]
        if source is None:
            return None
        if (source, place) in outputs:
            return outputs[source, place]
        name, node = operation(source), source
        picks = name in ("Select", "Index") or private.saved_number(source, "start")
        if picks or name not in (*_REARRANGING, "LogSoftmax"):
            return None
