"""The builder of scans, used as an importer uses it: a step is traced, and its needs are added on the way."""

import numpy as np
from helpers import assert_close, program_of, tensor_type

from rnnc import _trace as t
from rnnc._ops import Scan
from rnnc._reference import interpret
from rnnc._trace.loops import ScanBuilder

X = np.array([1.5, 2, 4, 8, 16], "f")


def test_a_loop_exits_early_and_counts_its_steps():
    def function(x, edge):
        loop = ScanBuilder()
        with loop.body.active():
            total = loop.carry(t.as_tensor(0.25))
            total.following = total.inner + loop.sequence(x) * loop.counter
            totals = loop.stack(total.following)
            going = loop.carry(t.as_tensor(True))  # found last, as a `break` is
            going.following = total.following < edge
        taken = loop.count_steps()
        loop.finish(x.shape[0], only_while=going)
        return total.final, totals.stacked, taken.final, going.final

    program = program_of(function, tensor_type("T"), tensor_type())
    total, totals, taken, going = interpret(program, X, np.float32(10))
    assert (total, totals.tolist(), taken, going) == (10.25, [0.25, 2.25, 10.25, 0, 0], 3, False)
    assert [y.item() for y in interpret(program, X, np.float32(1000))[2:]] == [5, True]


def test_what_no_result_needs_is_left_out():
    def function(x):
        loop, outer = ScanBuilder(), t.sum(x)
        with loop.body.active():
            late, later, idle = (loop.carry(t.as_tensor(-1.0), wanted=False) for _ in range(3))
            unread = loop.item("unread", idle.inner.type, lambda length: t.narrow(x, 0, 99, length))
            late.following, later.following = loop.sequence(x), late.inner
            idle.following = idle.inner + unread + outer
            delayed = loop.stack(later.inner)
        loop.finish(x.shape[0])
        return delayed.stacked

    program = program_of(function, tensor_type("T"))
    (scan,) = (node for node in program.graph.nodes if isinstance(node.op, Scan))
    assert (scan.op.constants, scan.op.carries, len(scan.inputs)) == (0, 2, 3)
    assert_close(interpret(program, X)[0], np.array([-1, -1, *X[:3]]))


def test_the_counter_of_a_reversed_loop_counts_steps():
    def function(x):
        loop = ScanBuilder()
        with loop.body.active():
            products = loop.stack(loop.sequence(x) * loop.counter)
        loop.finish(x.shape[0], reverse=True)
        return products.stacked

    assert_close(interpret(program_of(function, tensor_type("T")), X)[0], X * [4, 3, 2, 1, 0])
