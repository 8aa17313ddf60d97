from hypothesis import given
from hypothesis import strategies as st

from headrace.shapes.buckets import SizeRule, bucket_for, fit_rule, ladder

sizes = st.integers(1, 300) | st.integers(1, 1 << 40)
RUNGS = sorted({first << shift for first in (1, 3) for shift in range(42)})


@given(sizes)
def test_the_ladder_gives_the_next_rung(size):
    assert ladder(size) == min(rung for rung in RUNGS if rung >= size)


def test_less_than_a_third_of_a_bucket_is_padding():
    for size in [*range(1, 5000), *(rung + 1 for rung in RUNGS)]:
        assert 0 <= 3 * (ladder(size) - size) < ladder(size)


def test_the_ladder_has_two_buckets_for_each_doubling():
    assert len({ladder(size) for size in range(1, 2**12 + 1)}) == 2 * 12


@given(st.integers(1, 70), st.sets(st.integers(1, 60)))
def test_a_size_takes_the_smallest_named_bucket_that_holds_it_or_stays(size, named):
    assert bucket_for(size, sorted(named)) == min((bucket for bucket in named if bucket >= size), default=size)


@given(sizes)
def test_without_named_sizes_the_ladder_decides(size):
    assert bucket_for(size, None) == ladder(size)


def test_an_empty_axis_is_never_padded():
    assert bucket_for(0, None) == bucket_for(0, [4, 8]) == 0


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 8))
def test_a_rule_can_count_the_windows_of_a_pooling(size, window, stride):
    assert SizeRule(window, 1, 1, stride)(size) == len(range(0, size - window + 1, stride))


layers = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=3)


@given(layers, st.integers(1, 8), st.integers(100, 200))
def test_a_rule_fitted_on_two_steps_predicts_a_network_at_other_sizes(layers, upsampling, start):
    def output_size(size):
        for window, stride, padding in layers:
            size = (size + 2 * padding - window) // stride + 1
        return size * upsampling

    measured, size = {}, start
    while len(set(measured.values())) < 3:
        measured[size] = output_size(size)
        size += 1
    rule = fit_rule(measured)
    assert [rule(size) for size in range(100, 1000)] == [output_size(size) for size in range(100, 1000)]


@given(st.sets(sizes, min_size=1))
def test_an_output_as_long_as_its_input_needs_no_steps(measured):
    assert fit_rule({size: size for size in measured}) == SizeRule()


@given(st.integers(2, 8), st.integers(8, 40), st.integers(0, 39), st.sampled_from([-1, 1]))
def test_one_measurement_that_disagrees_leaves_no_rule(stride, start, offset, error):
    measured = {size: size // stride for size in range(start, start + 80)}
    measured[start + 20 + offset] += error
    assert fit_rule(measured) is None


def test_no_rule_is_guessed_from_too_little_or_fitted_to_another_law():
    assert fit_rule({size: size // 4 for size in range(9, 15)}) is None  # one step
    assert fit_rule({8: 2, 12: 3, 16: 4}) is None  # where the steps fall is unknown
    for law in (lambda _: 7, lambda size: size * size, lambda size: 50 - size, lambda size: size * 2 // 3):
        assert fit_rule({size: law(size) for size in range(4, 20)}) is None
