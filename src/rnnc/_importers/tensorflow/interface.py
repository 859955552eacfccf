"""Which tensors of a model are its inputs and outputs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.operators import unknown_output
from rnnc._importers.tensorflow.arrays import BOOL, INT64, Element, element_of, shape_of
from rnnc._importers.tensorflow.decoding import ref_of
from rnnc._importers.tensorflow.graph import Function, Node, Ref
from rnnc._importers.tensorflow.model import Model

_DEFAULT = "serving_default"
_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_DEAD_ENDS = ("Shape", "ShapeN", "Size", "Rank", "Switch", "Enter")  # the last two lead into bodies
_RESULT_TYPES = ("out_type", "output_type", "DstT", "Tout", "dtype", "Tparams", "T")
_TESTS = re.compile(r"(Less|Greater|Not)?(Equal)?|Logical.*|All|Any|Is(Nan|Inf|Finite)")
_LEFTOVER_OPERATORS = re.compile(
    r"Placeholder.*|Assert|PrintV2|Save.*|Assign.*|.*Summary.*|"
    r"Tensor(List|Array)(FromTensor|Reserve|Scatter|Set|Write|V3).*"
)
_LEFTOVER_NAMES = re.compile(
    r"(.*/)?((rnn|fw|bw)(_\d+)?/Min|Exit(_\d+)?|(while|cond)(_\d+)?/Identity(_\d+)?)"
)


@dataclass(frozen=True)
class Input:
    ref: Ref
    element: Element | None
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Interface:
    inputs: Mapping[str, Input]
    outputs: Mapping[str, Ref]
    function: Function
    unused: Sequence[str]  # inputs that these outputs do not need
    is_signature: bool


def interface_of(model: Model, chosen: Sequence[str] | None, named: Iterable[str]) -> Interface:
    """`chosen` is the user's outputs=. Any tensor in `named` becomes an input, as a feed_dict makes it."""
    signature, outputs = _outputs(model, chosen)
    known = {key: _signed(key, info) for key, info in signature.inputs.items()} if signature else {}
    for name in named:
        if name not in known and (ref := ref_of(name)).node in model.nodes:
            twins = [key for key, item in known.items() if item.ref == ref]
            known[name] = known.pop(twins[0]) if twins else _fed(model.nodes[ref.node], ref)
    taken = {item.ref for item in known.values()}
    for node in model.nodes.values():
        if node.op in _PLACEHOLDERS and Ref(node.name) not in taken:
            known.setdefault(node.name, _fed(node, Ref(node.name)))
    known = dict(sorted(known.items(), key=lambda pair: model.nodes[pair[1].ref.node].position))
    everything = Function(model.nodes, tuple(item.ref for item in known.values()), tuple(outputs.values()))
    plan = everything.plan(everything.results)
    signed = signature.inputs if signature and chosen is None else ()
    inputs = {name: item for name, item in known.items() if plan.reads(item.ref) or name in signed}
    unused = [name for name in known if name not in inputs]
    outside = frozenset(known[name].ref.node for name in unused)
    function = Function(
        model.nodes, tuple(x.ref for x in inputs.values()), everything.results, outside=outside
    )
    return Interface(inputs, outputs, function, unused, signature is not None and chosen is None)


def _outputs(model: Model, chosen: Sequence[str] | None) -> tuple[Any, dict[str, Ref]]:
    signatures = model.signatures
    usual = signatures.get(_DEFAULT, next(iter(signatures.values())) if len(signatures) == 1 else None)
    if chosen is None and usual is not None:
        return usual, _results(usual)
    if chosen is None and signatures:
        raise InputError(f"the model has the signatures {list(signatures)}; name one in outputs=")
    if chosen is None and model.checkpoint is not None:
        raise InputError(
            "the model has no signature; name its tensors in outputs=, or save it again with signatures="
        )
    if chosen is None:
        return None, _ends(model)
    picked = list(dict.fromkeys(head for name in chosen if (head := name.partition("/")[0]) in signatures))
    if len(picked) > 1:
        raise InputError(f"outputs= names the signatures {picked}; compile one engine for each")
    signature = signatures[picked[0]] if picked else usual
    results, outputs = _results(signature) if signature else {}, {}
    for name in chosen:
        key = name.removeprefix(f"{picked[0]}/") if picked else name
        if key in results:
            outputs[key] = results[key]
        elif name in picked:
            outputs.update(results)
        elif ref_of(name).node in model.nodes:
            outputs[name] = ref_of(name)
        else:
            raise unknown_output(name, [*results, *signatures, *model.nodes], lambda: results or _ends(model))
    return signature, outputs


def _results(signature: Any) -> dict[str, Ref]:
    """A signature keeps no order, so they are sorted, with output_2 before output_10."""
    keys = sorted(signature.outputs, key=lambda key: re.sub(r"\d+", lambda match: match[0].zfill(9), key))
    return {key: _signed(key, signature.outputs[key]).ref for key in keys}


def _ends(model: Model) -> dict[str, Ref]:
    """The nodes that nothing reads, less what building a graph leaves lying about."""
    users: dict[str, list[Node]] = defaultdict(list)
    for node in model.nodes.values():
        for ref in node.reads:
            users[ref.node].append(node)
    pending = [node for node in model.nodes.values() if node.op in _PLACEHOLDERS]
    reached: set[str] = set()  # from the values of an input
    while pending:
        if (node := pending.pop()).name not in reached and node.op not in _DEAD_ENDS:
            reached.add(node.name)
            pending += [user for user in users[node.name] if node.name in (x.node for x in user.inputs)]
    ends = {
        name: Ref(name)
        for name in model.nodes
        if name in reached and not users[name] and not _is_leftover(model, name)
    }
    if not ends:
        raise InputError("the graph does not say what its outputs are; name them with outputs=")
    return ends


def _is_leftover(model: Model, name: str) -> bool:
    origin = model.nodes[model.nodes.origin(Ref(name)).node]
    return bool(_LEFTOVER_OPERATORS.fullmatch(origin.op) or _LEFTOVER_NAMES.fullmatch(name))


def _signed(key: str, info: Any) -> Input:
    if not info.name:
        raise UnsupportedError(f"{key!r} in the signature is sparse or ragged; save one with dense tensors")
    return Input(ref_of(info.name), element_of(info.dtype), shape_of(info.tensor_shape))


def _fed(node: Node, ref: Ref) -> Input:
    """Only a placeholder declares its shape, but most nodes have an attribute that gives their type."""
    if node.op.startswith("Placeholder"):
        shape = node.attributes.get("shape")
        return Input(ref, node.attributes.get("dtype"), None if shape is None else tuple(shape))
    if _TESTS.fullmatch(node.op):
        return Input(ref, BOOL, None)
    given = next((node.attributes[key] for key in _RESULT_TYPES if key in node.attributes), None)
    given = given[ref.port] if isinstance(given, list) and isinstance(ref.port, int) else given
    return Input(ref, INT64 if node.op.startswith("StringToHash") else given, None)
