"""Saved files as a tree of prefixes."""

from milepost.store.tree import FileTree
from tests.store.views import held, saved


def test_a_file_descends_only_from_its_own_group_s_files_that_it_starts_with():
    root, middle, end = (saved(str(tokens), held("a", tokens)) for tokens in (100, 200, 300))
    branch = saved("branch", held("a", 100, then=[1]))
    other_group = saved("other group", held("a", 400), group="h")
    stranger = saved("A")
    tree = FileTree([end, other_group, branch, stranger, root, middle])
    assert set(tree.leaves) == {end, branch, other_group, stranger}
    assert (tree.chain(end), tree.chain(branch)) == ([root, middle, end], [root, branch])
    assert (tree.chain(other_group), tree.chain(stranger)) == ([other_group], [stranger])
