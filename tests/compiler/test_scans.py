import numpy as np
import pytest
from compiler.native import assert_matches, check, inputs_for, weights
from helpers import assert_close, executable_of, program_of, tensor_type

from rnnc import InputError
from rnnc import _trace as t
from rnnc._backends.cpu.backend import backend_named
from rnnc._ir import dims
from rnnc._library import norms, recurrent
from rnnc._reference import interpret

SIZES = [{"T": 1, "B": 1}, {"T": 5, "B": 2}, {"T": 37, "B": 7}, {"T": 9, "B": 31}]
both_thread_counts = pytest.mark.parametrize("threads", [1, 3])


def constants(*shapes, seed=0):
    return [t.as_tensor(weights(*shape, seed=seed + index)) for index, shape in enumerate(shapes)]


def lstm(x, hidden, seed=0, **options):
    shapes = (x.shape[2], 4 * hidden), (hidden, 4 * hidden), (4 * hidden,), (1, hidden), (1, hidden)
    *parameters, h, c = constants(*shapes, seed=seed)
    state = [t.broadcast_to(s, [x.shape[1], hidden]) for s in (h, c)]
    return recurrent.lstm(x, *state, *parameters, **options)


@both_thread_counts
@pytest.mark.parametrize("hidden", [1, 7, 16, 53])
def test_stacked_bidirectional_lstm(hidden, threads):
    def model(x):
        x, finals = t.transpose(x, [1, 0, 2]), []
        for layer in range(2):
            runs = [lstm(x, hidden, 10 * layer + 5 * reverse, reverse=reverse) for reverse in (False, True)]
            x = t.concatenate([run[0] for run in runs], 2)
            finals += [run[1:] for run in runs]
        return t.transpose(x, [1, 0, 2]), *map(t.stack, zip(*finals))

    check(model, tensor_type("B", "T", 11), sizes=SIZES, threads=threads)


@both_thread_counts
@pytest.mark.parametrize("reverse", [False, True])
def test_masked_rows_keep_their_state_whatever_the_padding_holds(reverse, threads):
    types = tensor_type("T", "B", 19), tensor_type("T", "B", dtype=t.BOOL)
    program = program_of(lambda x, mask: lstm(x, 40, mask=mask, reverse=reverse), *types)
    executable = executable_of(program, threads)
    generator = np.random.default_rng(0)
    for sizes, share in zip(SIZES + SIZES, [0.7, 0.5, 0.7, 0.4, 0.0, 1.0, 0.05, 1.0]):
        mask = generator.random((sizes["T"], sizes["B"])) < share
        x = np.where(mask[..., None], generator.normal(size=(*mask.shape, 19)), np.nan).astype("f4")
        assert_matches(executable, [x, mask])


@both_thread_counts
@pytest.mark.parametrize("reset_after", [False, True])
def test_gru(reset_after, threads):
    def model(x, h):
        return recurrent.gru(x, h, *constants((5, 63), (21, 63), (63,), (63,)), reset_after=reset_after)

    check(model, tensor_type("T", "B", 5), tensor_type("B", 21), sizes=SIZES, threads=threads)


@both_thread_counts
def test_weights_beyond_the_cache_are_walked_both_ways(threads):
    check(lambda x: lstm(x, 300), tensor_type("T", "B", 3), sizes=SIZES[:3], threads=threads)


@both_thread_counts
def test_a_cell_with_norms_and_a_product_of_joined_operands(threads):
    def model(x):
        w, u, scale = constants((9 + 12, 12), (9, 12), (12,))

        def step(state, items):
            given = norms.layer_norm(items[0] @ u, [-1], scale, None, 1e-5)
            h = t.tanh(
                norms.layer_norm(t.concatenate([items[0], state[0]], 1) @ w, [-1], None, None, 1e-5) + given
            )
            return [h], [h, given]

        (h,), stacks = t.scan(step, [t.zeros([x.shape[1], 12])], [x])
        return h, *stacks

    check(model, tensor_type("T", "B", 9), sizes=SIZES, threads=threads)


@both_thread_counts
@pytest.mark.parametrize(
    "step",
    [
        lambda a, b, x: (b, a + x),
        lambda a, b, x: (t.flip(a, 1) + x, b),
        lambda a, b, x: (t.concatenate([a[:, 1:], x[:, :1]], 1), a * 0.5 + b),
        lambda a, b, x: (t.tanh(a @ weights(24, 24)), a),
        lambda a, b, x: (a @ weights(24, 24) * 0.1 + a * 0.5 + x, x),
        lambda a, b, x: (a * 0.5 + t.mean(x + b, 0), t.flip(b, 0)),
        lambda a, b, x: (x, x),
    ],
    ids=["swap", "flip", "shift", "delay", "residual", "rows-meet", "same"],
)
def test_carries_are_not_overwritten_while_still_needed(step, threads):
    def model(x, a, b):
        finals, stacks = t.scan(lambda s, items: (step(*s, *items), [s[0], s[1] + 1]), [a, b], [x])
        return *finals, *stacks

    state = tensor_type("B", 24)
    sizes = [*SIZES, {"T": 300, "B": 40}]
    check(model, tensor_type("T", "B", 24), state, state, sizes=sizes, threads=threads)


@both_thread_counts
def test_attention_over_an_outer_sequence_and_nested_scans(threads):
    def model(x):
        memory = t.transpose(x, [1, 0, 2])

        def step(state, items):
            keys = memory @ weights(6, 6)
            scores = t.sigmoid(keys @ t.expand_dims(state[0] + items[0] @ weights(6, 6, seed=1), 2))
            context = (t.moveaxis(scores, 1, 2) @ memory)[:, 0]
            (total,), _ = t.scan(
                lambda s, i: ([s[0] * 0.5 + i[0] @ weights(6, 6, seed=2)], []), [context], [x]
            )
            return [t.tanh(total * 0.1)], [context]

        finals, stacks = t.scan(step, [x[0]], [x], reverse=True)
        return *finals, *stacks

    check(model, tensor_type("T", "B", 6), sizes=SIZES, threads=threads)


@both_thread_counts
def test_early_exit_with_a_measured_length(threads):
    def model(x):
        def step(state, items):
            total = state[2] + abs(items[0])
            return [t.max(total) < 3, state[1] + 1, total], [total]

        (_, steps, total), (stack,) = t.scan(step, [True, 0, t.zeros(x.shape[1:])], [x], early_exit=True)
        kept = t.narrow(stack, 0, 0, t.measure(steps, x.shape[0], "steps"))
        return stack, t.concatenate([kept * 2, t.expand_dims(total, 0)])

    check(model, tensor_type("T", "B"), sizes=SIZES, threads=threads)


@both_thread_counts
def test_a_branch_runs_one_side(threads):
    def model(x):
        return t.cond(x[0, 0, 0] > 0, lambda: [lstm(x, 4)[0], x], lambda: [x[..., :4] * 2, x + 1])

    check(model, tensor_type("T", "B", 5), sizes=SIZES * 2, threads=threads)


def test_a_bad_id_in_a_step_is_reported_with_its_layer():
    def model(ids):
        with t.layer("decoder.embed"):
            table = t.as_tensor(weights(10, 3))
            return t.scan(
                lambda s, i: ([s[0] + t.take(table, i[0], wrap=False, what="id")], []), [table[0]], [ids]
            )[0]

    executable = executable_of(program_of(model, tensor_type("T", dtype=t.INT)), 1)
    with pytest.raises(InputError, match=r"decoder\.embed: id 1000000000000 is out of range.*0 to 9"):
        executable.run([np.array([1, 10**12, -5])])
    assert_matches(executable, [np.array([1, 9, 0])])


def test_a_guard_on_a_measured_size_ends_the_call():
    def model(x, count):
        return t.narrow(x, 0, 0, t.measure(count, x.shape[0], "count"))[2]

    executable = executable_of(program_of(model, tensor_type("T", 3), tensor_type(dtype=t.INT)), 1)
    assert_matches(executable, [weights(5, 3), np.array(3)])
    with pytest.raises(InputError, match="count = 2"):
        executable.run([weights(5, 3), np.array(2)])


@both_thread_counts
def test_weights_that_are_inputs(threads):
    def model(x, w, r):
        state = t.zeros([x.shape[1], 13])
        y, h, _ = recurrent.lstm(x, state, state, t.transpose(w) * 0.2, r[:, ::-1] * 0.2)
        return y, t.transpose(t.reshape(x, [-1, 5])) @ t.reshape(y, [-1, 13]), h

    check(
        model, tensor_type("T", "B", 5), tensor_type(52, 5), tensor_type(13, 52), sizes=SIZES, threads=threads
    )


@both_thread_counts
def test_outputs_stored_over_inputs(threads):
    def model(x, table, r, flipped):
        y = t.scan(lambda s, items: ([t.tanh(s[0] @ r + items[0])], []), [x[0]], [x])[0][0]
        rows = t.scatter(table * 0.5, t.arange(y.shape[0]) * 2, y + table[:1], "add")
        return rows, r * 0.5 + 1, t.flip(flipped, 0) + 1, y

    program = program_of(
        model, tensor_type("T", "B", 4), tensor_type(70, 4), tensor_type(4, 4), tensor_type(40)
    )
    executable = executable_of(program, threads, in_place={0: 1, 1: 2, 2: 3})
    for sizes in SIZES:
        arrays = [0.3 * x for x in inputs_for(program, sizes)]
        expected = interpret(program, *arrays)
        for got, wanted in zip([*arrays[1:], executable.run(arrays)[3]], expected):
            assert_close(got, wanted)


def test_a_window_longer_than_any_measured_length_is_refused():
    def model(x, count):
        return 2 * t.windows(t.narrow(x, 0, 0, t.measure(count, x.shape[0], "longest", 1)), 0, 5)

    executable = executable_of(program_of(model, tensor_type("T"), tensor_type(dtype=t.INT)))
    assert_matches(executable, [weights(9), np.array(7)])
    with pytest.raises(InputError, match="longest"):
        executable.run([weights(2), np.array(2)])


@pytest.mark.parametrize("batch", [1, "B"])
def test_threads_share_a_scan_within_a_loop_that_measures(batch):
    def model(x, counts):
        projection, recurrent = constants((6, 400), (400, 400))

        def step(state, items):
            given, count = items[0] @ projection, t.measure(items[1], 6, "count")
            return t.scan(lambda h, _: ([t.tanh(given + h[0] @ recurrent)], []), state, [], length=count)

        return t.scan(step, [t.zeros([x.shape[1], 400])], [x, t.clip(counts, 0, 6)])[0]

    types = tensor_type("T", batch, 6), tensor_type("T", dtype=t.INT)
    check(model, *types, sizes=[{"T": 4, "B": 1}, {"T": 3, "B": 25}], threads=2)


def test_a_product_and_a_sum_add_to_their_carries_in_place():
    def model(x, total, column, w):
        def step(state, items):
            return [state[0] + items[0] @ w, state[1] + t.sum(items[0], 1)], []

        return t.scan(step, [total, column], [x])[0]

    types = tensor_type("T", "B", 16), tensor_type("B", 19), tensor_type("B"), tensor_type(16, 19)
    check(model, *types, sizes=[{"T": 3, "B": rows} for rows in (1, 3, 5, 7, 13, 29)])


@pytest.mark.parametrize(("is_masked", "threads"), [(True, 1), (False, 3)])
def test_many_rows_go_through_the_steps_in_blocks(is_masked, threads):
    def model(x, lengths):
        mask = t.expand_dims(t.arange(x.shape[0]), 1) < abs(lengths) if is_masked else None
        return lstm(lstm(x, 200, mask=mask)[0], 170, seed=9, mask=mask)

    types = tensor_type("T", "B", 3), tensor_type("B", dtype=t.INT)
    sizes = [{"T": 9, "B": 49}, {"T": 3, "B": 301}]
    check(model, *types, sizes=sizes, threads=threads)


def test_the_memory_of_a_step_stops_growing_with_the_rows():
    program = program_of(lambda x: lstm(x, 200)[1], tensor_type("T", "B", 3))
    workspace = backend_named().lowered(program, 1).workspace
    assert dims.evaluate(workspace, {"T": 1, "B": 1000}) < 4 * 1000 * 4 * 200
