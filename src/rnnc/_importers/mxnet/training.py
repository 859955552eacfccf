"""What MXNet does in training that a symbol's results do not show, for fine-tuning."""

from collections.abc import Iterable

from rnnc._errors import UnsupportedError
from rnnc._importers.mxnet.symbol import Node, with_bodies
from rnnc._importers.weights import FineTuning


def note_training_rules(nodes: Iterable[Node], tuning: FineTuning) -> None:
    for node in with_bodies(nodes):
        given = node.attributes
        factor = node.notes.get("__lr_mult__", node.notes.get("lr_mult", 1)) if node.is_variable else 1
        if factor == 0:
            tuning.frozen.add(node.name)
        elif factor != 1:
            tuning.note_train_mode(f"{node.name}: it has a learning rate of its own")
        if node.op == "_contrib_gradientmultiplier" and given.get("scalar", 1) != 1:
            raise UnsupportedError(
                f"{node.name}: rnnc cannot scale a gradient; write it as s * x + (1 - s) * BlockGrad(x)"
            )
        if node.op == "Dropout" and given.get("p", 0.5):
            tuning.note_train_mode(f"{node.name}: it has dropout")
        if node.op == "RNN" and given.get("p") and given.get("num_layers") != 1:
            tuning.note_train_mode(f"{node.name}: it has dropout between its layers")
        if "BatchNorm" in node.op and not given.get("use_global_stats"):
            tuning.note_train_mode(f"{node.name}: it has batch statistics")
        if given.get("act_type") == "rrelu":
            tuning.note_train_mode(f"{node.name}: it has a random slope")
