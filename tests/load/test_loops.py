"""Loops that stop, sizes from data and sampling, under threads, forks, kills, signals and short memory.

The babbler is a file of format 2. It draws tokens in a loop with no limit, and returns them as a list.
"""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from helpers import program_of, tensor_type
from load.support import BABBLER, finishes, frames, recurrent_program, run_script

import rnnc
from rnnc import _trace as t
from rnnc._host import memory
from rnnc._host.systems import SYSTEM
from rnnc._ir.dims import ROOM
from rnnc._ir.program import Listed, Number

X = np.ones((2, 4), "f4")


@pytest.fixture
def switching():
    """Threads change places at nearly every line."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def counting_program():
    def model(count):
        return t.arange(t.measure(count, ROOM, "count")), count + 0

    return program_of(model, tensor_type(dtype=t.INT))


def test_a_call_that_starts_again_keeps_its_seed_among_threads(switching):
    def babbled(engine, run):
        engine.seed(3)
        return {tuple(tokens) for _, tokens in run(lambda _: engine(X, np.array(300)), range(40))}

    with ThreadPoolExecutor(8) as pool:
        together = babbled(engine := rnnc.load(BABBLER, 1), pool.map)
    assert together == babbled(engine, map)
    assert [*map(len, together)] == [300] * 40


def test_threads_that_need_unequal_room_get_their_own_results_and_refusals(switching, monkeypatch):
    monkeypatch.setattr(memory, "LARGE_BYTES", 1 << 14)
    engine = rnnc.Engine(counting_program(), 1)

    def check(count):
        if count > 10**6:
            with pytest.raises(rnnc.InputError, match="outgrown the memory"):
                engine(np.array(count))
        else:
            np.testing.assert_array_equal(engine(np.array(count))[0], np.arange(count))

    counts = np.random.default_rng(0).choice([0, 5, 70, 900, 5000, 5000, 5000, 40_000, 1 << 60], 300)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, counts))
    assert not memory._ledger.promised


def test_a_large_result_of_a_measured_size_starts_on_a_huge_page():
    y, _ = rnnc.Engine(counting_program(), 1)(np.array(5_000_000))
    np.testing.assert_array_equal(y, np.arange(5_000_000))
    assert y.ctypes.data % (2 << 20) == 0


def test_a_large_room_is_kept_for_each_shape_that_needs_it_twice(monkeypatch):
    monkeypatch.setattr(memory, "LARGE_BYTES", 1 << 14)
    engine = rnnc.load(BABBLER, 1)
    code, starts_again = engine._executable.code, []
    with mock.patch.object(code, "_grow", wraps=code._grow) as grow:
        for rows in [1, 2] * 20:
            grow.reset_mock()
            assert len(engine(X[:rows], np.array(2000))[1]) == 2000
            starts_again.append(grow.called)
    assert starts_again == [True] * 4 + [False] * 32 + [True] * 2 + [False] * 2


def test_threads_restore_weights_that_others_give_up(switching, tmp_path):
    """Only the packed copy of large weights is kept, and each of these uses needs the other."""
    rnnc.Engine(recurrent_program(160), 1).save(tmp_path / "model.rnnc")
    engine, x = rnnc.load(tmp_path / "model.rnnc", 1), frames(5, 24)
    uses = [
        lambda: engine.save(tmp_path / "again.rnnc") or rnnc.load(tmp_path / "again.rnnc", 1)(x),
        lambda: pickle.loads(pickle.dumps(engine))(x),
        lambda: engine.stream(24)(x),
        lambda: np.stack(engine.map(x.swapaxes(0, 1)), 1),
    ]
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(lambda use: use(), uses):
            np.testing.assert_allclose(y, engine(x), atol=1e-5)
    assert (tmp_path / "again.rnnc").read_bytes() == (tmp_path / "model.rnnc").read_bytes()


def test_ctrl_c_anywhere_in_a_call_that_grows_leaves_the_engine_whole(monkeypatch):
    monkeypatch.setattr(memory, "LARGE_BYTES", 1 << 14)
    engine = rnnc.load(BABBLER, 1)

    def babbled(count):
        engine.seed(count)
        return engine(X, np.array(count))[1]

    expected, moment = [babbled(5), babbled(2000)], 1
    while not finishes(lambda: babbled(2000), moment):
        assert [babbled(5), babbled(2000)] == expected
        engine._executable.code._rooms.forget()
        moment += 1 + moment // 10
    assert moment > 100


@pytest.mark.parametrize("item", [0, Number(0)], ids=["arrays", "numbers"])
def test_a_list_that_is_far_larger_than_its_tensor_is_refused(item, monkeypatch):
    engine = rnnc.Engine(replace(counting_program(), results=Listed(item, 1)), 1)
    monkeypatch.setattr(SYSTEM, "available_bytes", lambda: 48 << 20)
    with pytest.raises(rnnc.InputError, match="not enough memory for a list of 1,000,000 results"):
        engine(np.array(10**6))
    assert engine(np.array(1000)) == [*range(1000)]


@pytest.mark.linux
def test_sizes_from_data_are_refused_within_a_real_limit():
    script = """
        import resource
        from rnnc._ir.dims import ROOM

        def squares(limit):
            def step(_, counts):
                x = t.cast(t.arange(t.measure(t.max(counts[0]), limit, "count")), t.FLOAT)
                pairs = t.expand_dims(x, 0) * t.expand_dims(x, 1)
                return [], [t.sum(pairs @ pairs[:, :1], None) + t.zeros(counts[0].shape)]

            counts = tensor_type("time", "batch", dtype=t.INT)
            return rnnc.Engine(program_of(lambda x: t.scan(step, [], [x])[1][0], counts), 1)

        babbler, x = rnnc.load(BABBLER, 1), np.ones((2, 4), "f4")
        endless, limited = squares(ROOM), squares(10**6)
        limit = (status("VmSize") << 10) + (100 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        before = status("VmHWM")
        for call in [
            lambda: babbler(x, np.array(1 << 62)),
            lambda: endless([[3], [10**4]]),
            lambda: endless([[(1 << 63) - 1]]),
            lambda: endless.map([[3], [3, 1 << 32]]),
            lambda: limited([[10**6]]),
        ]:
            try:
                call()
            except rnnc.InputError as error:
                print("memory" in str(error))
        assert status("VmHWM") - before < 60 << 10
        print(len(babbler(x, np.array(500))[1]), endless([[3]]).item())
    """
    assert run_script(script).split() == ["True"] * 5 + ["500", "0.0"]


@pytest.mark.linux
def test_forks_kills_ctrl_c_and_the_exit_while_loops_run(tmp_path):
    script = """
        import resource
        from load.test_interrupts import ENDLESS
        exec(ENDLESS)
        x, path = np.ones((2, 4), "f4"), os.environ["ENGINE"]

        def babbled(engine, count=200):
            engine.seed(1)
            return engine(x, np.array(count))[1]

        def in_child(work):
            if not (child := os.fork()):
                signal.alarm(200)
                os._exit(not work())
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        def killed_while_writing(work):
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
            work()

        print(in_child(lambda: killed_while_writing(lambda: rnnc.load(BABBLER, 2))) == -signal.SIGXFSZ)
        (babbler := rnnc.load(BABBLER, 2)).save(path)
        expected = babbled(babbler)
        print(in_child(lambda: killed_while_writing(lambda: babbler.save(path))) == -signal.SIGXFSZ)
        print(babbled(rnnc.load(path, 2)) == expected)

        try:
            after(0.02, signal.SIGINT)
            babbled(babbler, 1 << 62)
        except KeyboardInterrupt:
            print(babbled(babbler) == expected)

        # This call holds the pool and its worker until the process ends.
        engine = rnnc.Engine(program_of(by_row, tensor_type("n")), 2)
        threading.Thread(target=engine, args=(ones(0, -1),), daemon=True).start()
        time.sleep(0.02)
        works = lambda: engine(ones() * 8).sum() == 16000 and babbled(babbler) == expected
        print(works(), in_child(works) == 0)
    """
    output = run_script(script, ENGINE=str(tmp_path / "model.rnnc"), RNNC_CACHE=str(tmp_path / "cache"))
    assert output.split() == ["True"] * 6
