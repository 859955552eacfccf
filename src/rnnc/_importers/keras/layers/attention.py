"""Attention layers."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers.keras.layers.activations import masked_softmax
from rnnc._importers.keras.model import flatten
from rnnc._importers.keras.registry import Masked, Site, converts
from rnnc._ir.dims import Dim
from rnnc._trace import Tensor


def _distances(queries: Dim, keys: Dim) -> Tensor:
    """[queries, keys]: how many steps a key lies before a query."""
    return t.expand_dims(t.arange(queries), 1) - t.arange(keys)


def _all_of(masks: list[Tensor]) -> Tensor | None:
    return reduce(operator.and_, masks) if masks else None


def _score_weights(config: Mapping[str, Any]) -> list[str]:
    scale = ["scale"] if config.get("use_scale") else []
    return scale + (["concat_score_weight"] if config.get("score_mode") == "concat" else [])


@converts("Attention", "AdditiveAttention", weights=_score_weights)
def _attention(
    site: Site, inputs: list[Tensor], mask: Any = None,
    return_attention_scores: bool = False, use_causal_mask: bool = False, *,
    use_scale: bool, score_mode: str = "dot", causal: bool = False,
) -> Any:  # fmt: skip
    if not isinstance(inputs, list | tuple) or len(inputs) not in (2, 3):
        raise UnsupportedError("it takes [query, value] or [query, value, key]; else register a converter")
    query, value, key = inputs[0], inputs[1], inputs[-1]
    query_mask, value_mask = (mask or site.mask or [None, None])[:2]
    scale = site.weights.get("scale", 1)
    if site.layer.kind == "Attention" and score_mode == "dot":
        scores = query @ t.moveaxis(key, -1, -2) * scale
    else:
        sums = t.expand_dims(query, -2) + t.expand_dims(key, -3)
        if site.layer.kind == "AdditiveAttention":
            scores = t.sum(scale * t.tanh(sums), -1)
        else:
            scores = site.weights["concat_score_weight"] * t.sum(t.tanh(scale * sums), -1)
    masks = [] if value_mask is None else [t.expand_dims(value_mask, -2)]
    if causal or use_causal_mask:
        masks.append(_distances(*scores.shape[-2:]) >= 0)
    probabilities = masked_softmax(scores, [-1], _all_of(masks), site.version.since(3, 16))
    y = probabilities @ value
    y = y if query_mask is None else t.where(t.expand_dims(query_mask, -1), y, 0)
    result = Masked(y, flatten(site.inherited)[0])
    return [result, probabilities] if return_attention_scores else result


def _projections(config: Mapping[str, Any]) -> list[str]:
    names = ["query", "key", *(["gate"] if config.get("use_gate") else []), "value", "attention_output"]
    parts = ["kernel", "bias"] if config.get("use_bias", True) else ["kernel"]
    return [f"{name}/{part}" for name in names for part in parts]


def _projected(site: Site, name: str, x: Tensor, depth: int = 1) -> Tensor:
    kernel, bias = site.weights[f"{name}/kernel"], site.weights.get(f"{name}/bias")
    y = t.contract(x, t.reshape(kernel, [*kernel.shape[:depth], -1]), depth=depth)
    y = y if bias is None else y + t.reshape(bias, [-1])
    return t.reshape(y, [*y.shape[:-1], *kernel.shape[depth:]])


@converts("MultiHeadAttention", weights=_projections)
def _multi_head_attention(
    site: Site, query: Tensor, value: Tensor, key: Tensor | None = None, query_mask: Any = None,
    value_mask: Any = None, key_mask: Any = None, attention_mask: Any = None,
    return_attention_scores: bool = False, use_causal_mask: bool = False, *,
    num_heads: int, key_dim: int, value_dim: int | None, use_bias: bool, output_shape: Any,
    attention_axes: Any, dropout: float = 0.0, use_gate: bool = False, sliding_window: int | None = None,
) -> Any:  # fmt: skip
    version, context = site.version, site.context
    if query.ndim != 3 or attention_axes not in (None, 1, [1]):
        raise UnsupportedError("only axis 1 of [batch, time, features] is supported; register a converter")
    site.weight("query/kernel", num_heads, key_dim)
    masks = [] if attention_mask is None else [t.as_tensor(attention_mask, t.BOOL)]
    carried = context.mask_of([query, value, key]) if version.since(2, 10) else [None] * 3
    for stated, own, axis in zip((query_mask, value_mask, key_mask), carried, (-1, -2, -2)):
        if (mask := own if stated is None else stated) is not None:
            masks.append(t.expand_dims(t.as_tensor(mask, t.BOOL), axis))
    if use_causal_mask:
        masks.append(_distances(query.shape[1], value.shape[1]) >= 0)
    if sliding_window is not None:
        masks.append(abs(_distances(query.shape[1], value.shape[1])) < sliding_window)
    key = value if key is None else key
    if version.since(3, 8):  # it strips the masks from its inputs, for every later reader too
        for x in (query, value, key):
            context.set_mask(x, None)

    q, k, v = (_projected(site, *pair) for pair in (("query", query), ("key", key), ("value", value)))
    scores = t.transpose(q * key_dim**-0.5, [0, 2, 1, 3]) @ t.transpose(k, [0, 2, 3, 1])
    mask = _all_of([t.expand_dims(mask, 1) if mask.ndim == 3 else mask for mask in masks])
    # Without dropout or scores Keras 3 takes a fused path, which zeroes nothing.
    zeroes = version.since(3, 10) and bool(dropout or return_attention_scores)
    is_fused = version.since(3, 7) and not (dropout or return_attention_scores)
    adds = not (is_fused or site.layer.config.get("softmax_robust_masking"))
    probabilities = masked_softmax(scores, [-1], mask, zeroes, adds)
    heads = t.transpose(probabilities @ t.transpose(v, [0, 2, 1, 3]), [0, 2, 1, 3])
    if use_gate:
        heads = heads * t.sigmoid(_projected(site, "gate", query))
    result = Masked(_projected(site, "attention_output", heads, depth=2), carried[0])
    return [result, probabilities] if return_attention_scores else result
