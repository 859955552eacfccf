"""Loops and branches. The attributes that end in `_locs` say how a node's inputs map to its bodies'."""

from collections.abc import Sequence
from typing import Any

from rnnc import _trace as t
from rnnc._importers.mxnet.elements import like
from rnnc._importers.mxnet.registry import listed, operator
from rnnc._importers.mxnet.walker import Body
from rnnc._trace import Tensor


@operator("_foreach", ignores="num_outputs")
def foreach(
    body: Body, *inputs: Tensor, num_out_data: int, in_data_locs: Any, in_state_locs: Any, remain_locs: Any
) -> list[Tensor]:
    """The inputs are sequences, states and the rest; each list gives their places among the body's inputs."""
    sequences, states = len(listed(in_data_locs)), len(listed(in_state_locs))
    places = [*listed(in_data_locs), *listed(in_state_locs), *listed(remain_locs)]
    results: list[Tensor] = []

    def step(old: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        items = [x if x.ndim else t.reshape(x, [1]) for x in items]  # MXNet has no scalars
        arguments = map(like, [*items, *old, *inputs[sequences + states :]], inputs)
        placed = dict(zip(places, arguments, strict=True))
        results[:] = body([placed[place] for place in range(len(places))])
        return results[num_out_data:], results[:num_out_data]

    final, stacked = t.scan(step, inputs[sequences : sequences + states], inputs[:sequences])
    return list(map(like, [*stacked, *final], results))


def _chosen(inputs: Sequence[Tensor], places: Any) -> list[Tensor]:
    return [inputs[place] for place in listed(places)]


@operator("_cond", ignores="num_outputs")
def cond(
    test: Body,
    then: Body,
    otherwise: Body,
    *inputs: Tensor,
    cond_input_locs: Any,
    then_input_locs: Any,
    else_input_locs: Any,
) -> list[Tensor]:
    computed: list[Tensor] = []

    def branch(body: Body, places: Any) -> list[Tensor]:
        computed[:] = body(_chosen(inputs, places))
        return list(computed)

    results = t.cond(
        test(_chosen(inputs, cond_input_locs))[0],
        lambda: branch(then, then_input_locs),
        lambda: branch(otherwise, else_input_locs),
    )
    return list(map(like, results, computed))


@operator("_while_loop", ignores="num_outputs")
def while_loop(
    test: Body,
    body: Body,
    *inputs: Tensor,
    num_out_data: int,
    max_iterations: int,
    cond_input_locs: Any,
    func_input_locs: Any,
    func_var_locs: Any,
) -> list[Tensor]:
    """Outputs have `max_iterations` rows. Those after the last step, which MXNet leaves unset, are zero."""
    carried = [listed(func_input_locs)[place] for place in listed(func_var_locs)]
    computed: list[Tensor] = []

    def step(old: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        current = [like(dict(zip(carried, old)).get(place, x), x) for place, x in enumerate(inputs)]

        def advance() -> list[Tensor]:
            computed[:] = body(_chosen(current, func_input_locs))
            return computed

        def stay() -> list[Tensor]:
            return [*(t.zeros(y.shape, y.dtype) for y in computed[:num_out_data]), *old]

        results = t.cond(test(_chosen(current, cond_input_locs))[0], advance, stay)
        return results[num_out_data:], results[:num_out_data]

    final, stacked = t.scan(step, _chosen(inputs, tuple(carried)), length=max_iterations)
    return list(map(like, [*stacked, *final], computed))
