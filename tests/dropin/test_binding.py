"""I/O binding and OrtValues: each program runs on our session and on a plain one, and must see the same."""

import gc
import random
import threading

import numpy as np
import onnxruntime as ort
import pytest

import headrace as hr
from headrace.buckets.builder import builder
from tests.dropin.compare import failure, has_own_session
from tests.libraries import late_ones
from tests.models import ONE, add_one, floats, model
from tests.mutation.unseen import ones_after, overwrite
from tests.pieces.cases import DETECTOR, picture

TWO = model("(float[n, 4] x) => (float[n, 4] y, float[n, 4] z) { y = Add(x, one) z = Neg(x) }", one=ONE)
X = floats(2, 4)


@pytest.fixture
def place(target):
    return target["device"].partition(":")[0]


@pytest.fixture
def value(place):
    return lambda array, where=None: ort.OrtValue.ortvalue_from_numpy(array.copy(), where or place)


@pytest.fixture
def same(pair):
    """Runs the program, which yields arrays, on both. Returns ours, which must have served all of it."""

    def same(program, source=TWO, *warm):
        ours, plain = pair(source)
        ours.warmup(*warm or [{"x": X}])
        seen, expected = ([np.array(array) for array in program(session)] for session in (ours, plain))
        assert len(seen) == len(expected) > 0
        for actual, wanted in zip(seen, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)
        assert ours.stats()["replays"] > 0 == ours.stats()["passed_on"] and not has_own_session(ours)
        return ours

    return same


def by_address(value):
    return value.device_name(), 0, np.float32, value.shape(), value.data_ptr()


def test_bound_memory_is_read_and_written_at_each_run(same, value):
    def program(session):
        binding, x, y, z = session.io_binding(), value(X), value(0 * X), value(0 * X, "cpu")
        binding.bind_input("x", *by_address(x))
        binding.bind_ortvalue_output("z", z)
        binding.bind_output("y", *by_address(y))
        for seed in range(3):
            x.update_inplace(floats(2, 4, seed=seed))
            binding.synchronize_inputs(), session.run_with_iobinding(binding), binding.synchronize_outputs()
            yield from (y.numpy(), z.numpy(), *binding.copy_outputs_to_cpu())
            yield [output.data_ptr() for output in binding.get_outputs()] == [z.data_ptr(), y.data_ptr()]

    assert same(program).stats()["replays"] == 3


def test_an_output_may_be_its_own_input(same, value):
    def program(session):
        binding, state = session.io_binding(), value(X)
        binding.bind_ortvalue_input("x", state), binding.bind_ortvalue_output("y", state)
        for _ in range(3):
            session.run_with_iobinding(binding)
            yield state.numpy()

    same(program)


@pytest.mark.parametrize("where", [None, "cpu"])
def test_an_allocated_output_is_reused_until_it_is_bound_again(same, place, where):
    def program(session):
        binding, kept = session.io_binding(), []
        for seed, binds in enumerate([True, False, True]):
            binding.bind_cpu_input("x", floats(2, 4, seed=seed))
            if binds:
                binding.bind_output("y", where or place)
            session.run_with_iobinding(binding)
            kept.append(ort.OrtValue(binding.get_outputs_as_ortvaluevector()[0]) if seed else binding.get_outputs()[0])
            yield kept[-1].device_name() == (where or place)
            yield kept[-1].numpy()
            if seed == 1:
                yield kept[0].numpy()

    same(program)


def test_a_host_input_is_read_when_the_engine_would_read_it(same):
    def program(session):
        binding, x = session.io_binding(), X.copy()
        binding.bind_cpu_input("x", x), binding.bind_output("y")
        x += 1
        session.run_with_iobinding(binding)
        yield from binding.copy_outputs_to_cpu()

    same(program)


@pytest.mark.parametrize(("kind", "dtype"), [("bool", bool), ("int64", np.int64), ("float16", np.float16)])
@pytest.mark.parametrize(("dims", "shape"), [("[n]", (3,)), ("", ()), ("[n]", (0,))])
def test_each_kind_of_value_comes_back(pair, value, place, kind, dtype, dims, shape):
    ours, _ = pair(model(f"({kind}{dims} x) => ({kind}{dims} y) {{ y = Identity(x) }}"))
    binding, x = ours.io_binding(), np.ones(shape, dtype)
    binding.bind_ortvalue_input("x", value(x)), binding.bind_output("y", place)
    ours.run_with_iobinding(binding)
    for y in (*binding.get_outputs(), *ours.run_with_ort_values(None, {"x": value(x)})):
        np.testing.assert_array_equal(y.numpy(), x, strict=True)
    assert (ours.stats()["requests"], ours.stats()["passed_on"]) == (2, 0)


def test_values_go_in_and_come_out_and_outlive_the_session(same, value):
    results = []

    def program(session):
        results.extend(session.run_with_ort_values(["z", "y"], {"x": value(X)}))
        yield [result.device_name() for result in results[-2:]]
        yield from session.run(None, {"x": results[-1]})
        yield from session.run(["z"], {"x": value(X)})

    same(program)._accelerator.step_aside("the test is over")
    gc.collect()
    np.testing.assert_array_equal([result.numpy() for result in results], [-X, X + 1] * 2)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program_of_bindings(same, value, place, seed):
    def program(session):
        draw, binding, keep = random.Random(seed), session.io_binding(), []
        for step in range(25):
            array, where = floats(draw.choice([2, 2, 3, 5, 6]), 4, seed=step), draw.choice([place, "cpu"])
            keep.append(x := value(array, where))
            binding.bind_input("x", *by_address(x)) if draw.random() < 0.5 else binding.bind_ortvalue_input("x", x)
            binding.clear_binding_outputs()
            for name in draw.sample(["y", "z"], draw.choice([1, 2])):
                keep.append(out := value(0 * array, draw.choice([place, "cpu"])))
                binding.bind_output(name, *draw.choice([by_address(out), (place,), ("cpu",)]))
            session.run_with_iobinding(binding)
            yield from (*binding.copy_outputs_to_cpu(), *(each.numpy() for each in keep[-3:]))

    same(program, TWO, {"x": X}, {"x": floats(6, 4)})


def test_a_model_whose_sizes_depend_on_values_is_bound_too(same, value, place):
    def program(session):
        binding = session.io_binding()
        for feed in (picture(), picture(seed=2), picture(score=-5), picture(score=5)):
            for name, array in feed.items():
                binding.bind_ortvalue_input(name, value(array.astype(np.float32)))
            binding.bind_output("found", place)
            session.run_with_iobinding(binding)
            yield from binding.copy_outputs_to_cpu()

    same(program, DETECTOR, picture())


def test_a_build_does_not_read_bound_memory_after_its_run(pair, value):
    ours, _ = pair(model("(int64[2] x) => (float[2] y) { y = Gather(table, x) }", table=floats(3)))
    binding, x, may_build = ours.io_binding(), value(np.int64([0, 1])), threading.Event()
    binding.bind_input("x", x.device_name(), 0, np.int64, [2], x.data_ptr()), binding.bind_output("y")
    builder.add(None, (may_build.wait() and None for _ in [0]))
    for _ in range(3):
        ours.run_with_iobinding(binding)
    x.update_inplace(np.int64([99, 99]))
    may_build.set()
    ours.warmup()
    assert ours.stats()["buckets"] == 1, ours.explain()


MISTAKES = {
    "an unknown input": lambda b, x: b.bind_cpu_input("other", X),
    "an unknown output": lambda b, x: b.bind_output("other"),
    "an unknown output with memory": lambda b, x: b.bind_output("other", *by_address(x)),
    "no output": lambda b, x: b.clear_binding_outputs(),
    "no input": lambda b, x: b.clear_binding_inputs(),
    "an input's type": lambda b, x: b.bind_cpu_input("x", X.astype(np.int32)),
    "an input's rank": lambda b, x: b.bind_cpu_input("x", X[0]),
    "a list": lambda b, x: b.bind_cpu_input("x", X.tolist()),
    "an unknown device": lambda b, x: b.bind_input("x", "tpu", *by_address(x)[1:]),
    "an output's size": lambda b, x: b.bind_output("y", x.device_name(), 0, np.float32, [1, 4], x.data_ptr()),
    "an output's type": lambda b, x: b.bind_output("y", x.device_name(), 0, np.int32, [2, 4], x.data_ptr()),
    "memory without a shape": lambda b, x: b.bind_output("y", buffer_ptr=x.data_ptr()),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_bad_binding_raises_the_engines_error_and_the_next_is_served(pair, value, mistake):
    def run(session, binding, change):
        binding.clear_binding_inputs(), binding.clear_binding_outputs()
        binding.bind_ortvalue_input("x", x := value(X)), binding.bind_output("y")
        change(binding, x)
        session.run_with_iobinding(binding)

    ours, plain = pair(add_one())
    binding = ours.io_binding()
    errors = []
    for session, used in ((ours, binding), (plain, plain.io_binding())):
        with pytest.raises(Exception) as caught:
            run(session, used, mistake)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]
    before = ours.stats()["requests"]
    run(ours, binding, lambda *_: None)
    assert (binding.copy_outputs_to_cpu()[0] == X + 1).all() and ours.stats()["requests"] == before + 1


def test_an_allocated_output_refuses_another_shape(pair):
    def twice(session):
        (binding := session.io_binding()).bind_output("y")
        for rows in (2, 3):
            binding.bind_cpu_input("x", floats(rows, 4))
            session.run_with_iobinding(binding)

    ours, plain = pair(add_one())
    assert failure(twice, ours) == failure(twice, plain)


def test_the_installed_class_makes_a_served_binding_and_the_engines_own_still_works(target):
    own_class = ort.IOBinding
    hr.install(**target)
    session = ort.InferenceSession(add_one())
    reached_into = session.io_binding()
    for binding in (ort.IOBinding(session), own_class(session), reached_into):
        binding.bind_cpu_input("x", X), binding.bind_output("y")
        if binding is reached_into:
            binding._iobinding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert isinstance(binding, ort.IOBinding) and (binding.copy_outputs_to_cpu()[0] == X + 1).all()
    assert (session.stats()["requests"], session.stats()["passed_on"]) == (1, 2)
    hr.uninstall()
    assert ort.IOBinding is own_class


@pytest.mark.parametrize("device", ["late"], indirect=True)
def test_a_device_input_that_a_gpu_reads_on_the_host_is_copied_as_it_is_bound(device):
    session = hr.InferenceSession(add_one(), headrace={"device": device, "graphs": True})
    binding, producer = session.io_binding(), device.stream()
    binding._is_on_gpu, binding._read_on_host, device.driver.default_streams = True, {"x"}, (producer.handle,)
    x = ones_after(producer)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.address), binding.bind_output("y")
    overwrite(x, producer)
    session.run_with_iobinding(binding)
    assert (binding.copy_outputs_to_cpu()[0] == 2).all()


def test_a_warm_run_waits_once_and_allocates_nothing(device):
    session = hr.InferenceSession(TWO, providers=None, headrace={"device": device, "graphs": True})
    session.warmup({"x": X})
    binding, tensors = session.io_binding(), [device.upload(X) for _ in "xyz"]
    for name, tensor in zip("xyz", tensors, strict=True):
        tensor.ready.synchronize()
        bind = binding.bind_input if name == "x" else binding.bind_output
        bind(name, device.driver.kind, 0, np.float32, X.shape, tensor.address)
    session.run_with_iobinding(binding)
    before = session.stats()
    session.run_with_iobinding(binding)
    grown = [session.stats()[key] - before[key] for key in ("replays", "host_waits", "allocations", "uploads")]
    assert grown == [1, 1, 0, 0] and (tensors[2].numpy() == -X).all()


@pytest.mark.gpu
def test_synchronizing_the_inputs_waits_for_another_librarys_stream(library):
    session = hr.InferenceSession(model("(float[1024] x) => (float[1024] y) { y = Neg(x) }"))
    session.warmup({"x": floats(1024)})
    (binding := session.io_binding()).bind_output("y")
    binding.bind_input("x", "cuda", 0, np.float32, [1024], library.address(_x := late_ones(library)))
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert (binding.copy_outputs_to_cpu()[0] == -1).all() and session.stats()["replays"] == 1
