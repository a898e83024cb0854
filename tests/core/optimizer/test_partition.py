from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.core.optimizer.partition import CUT_ELEMENTS, Item, assign, partition

ITEMS = st.lists(
    st.builds(
        Item,
        st.integers(1, 300) | st.integers(1, 10**7),
        st.sampled_from([2, 8, 12]),
        st.booleans(),
    ),
    min_size=1,
    max_size=12,
)


def weights(items, parts):
    return [sum((stop - start) * items[i].element_bytes for i, start, stop in p) for p in parts]


@settings(max_examples=100)
@given(ITEMS, st.integers(1, 40))
def test_every_element_is_in_one_partition_and_in_order(items, count):
    parts = partition(items, count)
    assert len(parts) <= count
    reached = [0] * len(items)
    for index, start, stop in (span for part in parts for span in part):
        assert start == reached[index] < stop
        assert start % CUT_ELEMENTS == 0
        assert items[index].cuttable or (start, stop) == (0, items[index].numel)
        reached[index] = stop
    assert reached == [item.numel for item in items]


@given(ITEMS, st.integers(1, 40))
def test_cuttable_items_are_balanced_by_bytes(items, count):
    items = [item._replace(cuttable=True) for item in items]
    sizes = weights(items, partition(items, count))
    block = 12 * CUT_ELEMENTS  # The widest piece that cannot be cut, and so the least share.
    assert max(sizes) <= 1.02 * max(sum(sizes) / count, block) + block


def test_cuttable_items_level_the_whole_ones():
    items = [Item(12800, 4, False), Item(25600, 4, True), Item(12800, 8, True)]
    assert weights(items, partition(items, 4)) == [64000] * 4


def test_whole_items_go_heaviest_first_to_the_lightest_bin():
    assert assign([1, 5, 2, 2], 2) == [1, 0, 1, 1]


def test_far_more_partitions_than_elements_cost_nothing():
    assert len(partition([Item(130, 4, True)], 10**12)) == 3
