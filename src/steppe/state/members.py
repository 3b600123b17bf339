"""The keys in one group of an index, in no order.

Most groups are small. A tuple holds those in less memory than a persistent map, and is quicker to copy.
"""

from typing import Any

from immutables import Map

Members = tuple[Any, ...] | Map[Any, bool]


def with_keys(members: Members, keys: list[Any], longest_tuple: int) -> Members:
    """None of `keys` is a member yet."""
    if not isinstance(members, tuple):
        return members.set(keys[0], True) if len(keys) == 1 else members.update(dict.fromkeys(keys, True))
    members += tuple(keys)
    return members if len(members) <= longest_tuple else Map(dict.fromkeys(members, True))


def after_moves(members: Members, moved: dict[Any, bool], longest_tuple: int) -> Members:
    """`moved` says of some keys whether they are members now."""
    if isinstance(members, tuple):
        unmoved = tuple([key for key in members if key not in moved])
        return with_keys(unmoved, [key for key, stays in moved.items() if stays], longest_tuple)
    draft = members.mutate()
    for key, stays in moved.items():
        if stays:
            draft[key] = True
        elif key in draft:
            del draft[key]
    return draft.finish()
