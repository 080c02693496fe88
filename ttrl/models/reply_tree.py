"""Replies as a prefix tree of their own. A list of names has the same one after every photo, so it is built once."""

import functools

import numpy

Replies = tuple[tuple[int, ...], ...]


class ReplyTree:
    """In depth-first order. It lacks each reply's last token, which predicts nothing."""

    def __init__(self, replies: Replies) -> None:
        self.ids: list[int] = []
        self.depths: list[int] = []
        self.subtree_ends: list[int] = []
        nodes: dict[tuple[int, int], int] = {}
        paths: dict[tuple[int, ...], list[int]] = {}
        for stem in sorted({reply[:-1] for reply in replies}):
            path = paths[stem] = [-1]
            for depth, token in enumerate(stem):
                path.append(nodes.setdefault((path[-1], token), len(self.ids)))
                if path[-1] == len(self.ids):
                    self.ids.append(token)
                    self.depths.append(depth)
                    self.subtree_ends.append(0)
            for slot in path[1:]:
                self.subtree_ends[slot] = len(self.ids)
        self.leaves = [path[1:] for path in paths.values() if path[1:] and self.subtree_ends[path[-1]] == path[-1] + 1]
        # For each token of each reply: itself, and the slot that predicts it, counted from the prompt's last.
        self.targets = numpy.array([token for reply in replies for token in reply])
        self.predictors = numpy.array([slot + 1 for reply in replies for slot in paths[reply[:-1]]])
        self.lengths = numpy.array([len(reply) for reply in replies])


reply_tree = functools.lru_cache(64)(ReplyTree)
