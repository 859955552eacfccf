"""Loops and branches. The attributes that end in `_locs` say how a node's inputs map to its bodies'."""

from collections.abc import Sequence
from typing import Any

from rnnc import _trace as t
from rnnc._importers.mxnet.elements import like
from rnnc._importers.mxnet.registry import listed, operator
from rnnc._importers.mxnet.walker import Body
from rnnc._ir.dims import Dim
from rnnc._trace import Tensor
from rnnc._trace.loops import Carry, ScanBuilder


@operator("_foreach", ignores="num_outputs")
def foreach(
    body: Body, *inputs: Tensor, num_out_data: int, in_data_locs: Any, in_state_locs: Any, remain_locs: Any
) -> list[Tensor]:
    """The inputs are sequences, states and the rest; each list gives their places among the body's inputs."""
    sequences, states = len(listed(in_data_locs)), len(listed(in_state_locs))
    places = [*listed(in_data_locs), *listed(in_state_locs), *listed(remain_locs)]
    length, loop, reason = inputs[0].shape[0], ScanBuilder(), "its data must be equally long"
    data = [t.with_shape(x, (length, *x.shape[1:]), reason) for x in inputs[:sequences]]
    with loop.body.active():
        items = [x if x.ndim else t.reshape(x, [1]) for x in map(loop.sequence, data)]  # MXNet has no scalars
        old = [loop.carry(x).inner for x in inputs[sequences : sequences + states]]
        arguments = map(like, [*items, *old, *inputs[sequences + states :]], inputs)
        placed = dict(zip(places, arguments, strict=True))
        results = body([placed[place] for place in range(len(places))])
    return _finished(loop, length, results, num_out_data)


def _finished(
    loop: ScanBuilder, length: Dim, results: Sequence[Tensor], outputs: int, going: Carry | None = None
) -> list[Tensor]:
    """A step gives its outputs and then its states, and so does the loop."""
    states = [carry for carry in loop.carries if carry is not going]
    for carry, following in zip(states, results[outputs:], strict=True):
        carry.following = following
    stacks = [loop.stack(y) for y in results[:outputs]]
    loop.finish(length, only_while=going)
    return list(map(like, [y.stacked for y in stacks] + [carry.final for carry in states], results))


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

    def with_states(states: Sequence[Tensor]) -> list[Tensor]:
        return [like(dict(zip(carried, states)).get(place, x), x) for place, x in enumerate(inputs)]

    def holds(states: Sequence[Tensor]) -> list[Tensor]:
        return [t.reshape(t.cast(test(_chosen(with_states(states), cond_input_locs))[0], t.BOOL), ())]

    initial, loop = [inputs[place] for place in carried], ScanBuilder()
    going = loop.carry(holds(initial)[0])
    with loop.body.active():
        results = body(_chosen(with_states([loop.carry(x).inner for x in initial]), func_input_locs))
        # MXNet makes no test after the last step allowed, where one might read out of range.
        is_last = loop.counter == max_iterations - 1
        (going.following,) = t.cond(
            is_last, lambda: [t.as_tensor(False)], lambda: holds(results[num_out_data:])
        )
    return _finished(loop, max_iterations, results, num_out_data, going)
