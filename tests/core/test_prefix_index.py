"""Finding prompts by their keys."""

from milepost.core.prefix_index import PrefixIndex


def keys(word):
    return b"".join(letter.encode() * 4 for letter in word)


def index_of(*words):
    return PrefixIndex(keys, words)


def test_the_neighbours_of_a_prompt_are_those_that_sort_beside_it():
    index = index_of("d", "ab", "a", "c", "ad")
    assert [index.near(keys(word)) for word in ("ac", "", "z")] == [["ab", "ad"], ["a"], ["d"]]
    assert index.near(keys("aa"), each_side=2) == ["a", "ab", "ad"]


def test_a_prompt_s_extensions_and_its_starts_are_found_past_other_branches():
    index = index_of("a", "aa", "ab", "aba", "abb", "abc", "abcd", "ac", "b")
    assert list(index.extending(keys("abc"))) == ["abc", "abcd"]
    assert list(index.along(keys("abcz"))) == ["abc", "ab", "a"]


def test_a_copy_changes_apart_from_its_original():
    index = index_of("a", "ab")
    twin = index.copy()
    twin.remove("a")
    twin.add("aa")
    assert (list(index.extending(b"")), list(twin.extending(b""))) == (["a", "ab"], ["aa", "ab"])
