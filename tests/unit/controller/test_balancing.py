"""The choice of a replica for a request."""

from berth.controller.balancing import Candidate, PrefixAffinity, choose_replica


def choose(*loads, kv_tokens=(1000, 1000, 1000), preferred=None, sequences=1):
    """Choose among replicas with these loads. Later ones were chosen longer ago."""
    candidates = [Candidate(i, load, kv_tokens[i], -i) for i, load in enumerate(loads)]
    return choose_replica(candidates, preferred, sequences)


def test_the_least_loaded_replica_is_chosen():
    assert choose(3, 1, 2) == 1


def test_a_tie_goes_to_the_replica_chosen_longest_ago():
    assert choose(0, 0) == 1


def test_load_is_relative_to_the_size_of_the_kv_cache():
    assert choose(4, 2, kv_tokens=(4000, 1000)) == 0
    assert choose(1, 0, kv_tokens=(4000, 1000), sequences=8) == 0


def test_the_preferred_replica_is_chosen_until_it_is_overloaded():
    assert (choose(3, 0, preferred=0), choose(4, 0, preferred=0)) == (0, 1)
    assert (choose(30, 20, preferred=0), choose(34, 20, preferred=0)) == (0, 1)


def test_affinity_follows_the_longest_whole_earlier_prompt():
    affinity = PrefixAffinity()
    affinity.record([1, 2], 7)
    affinity.record([1, 2, 3], 8)
    assert [affinity.find(keys) for keys in ([1, 2, 9], [1, 2, 3, 4], [1, 5])] == [7, 8, None]
