"""A draft as a tree, and the best-first search that grows the trees of a batch.

A token's survival is the probability that it and all of its ancestors are accepted. The expected
number of accepted tokens is the sum of the survivals. A child never survives more often than its
parent, so taking tokens in order of survival gives the best tree of every size.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence

Path = tuple[int, ...]  # drafted tokens that follow the committed ones
# It returns tokens that may follow a path, each with its probability of being the one drawn there.
NextTokens = Callable[[Path], Iterable[tuple[int, float]]]

_MIN_SURVIVAL = 0.01  # Even where a row is free, such a token is not worth the search.


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A drafted token, or the root, which stands for the last committed token."""

    path: Path
    survival: float
    parent: "Node | None" = None
    children: dict[int, "Node"] = dataclasses.field(default_factory=dict)  # likeliest first


class DraftTree:
    """The tokens that one sequence will have verified."""

    def __init__(
        self, next_tokens: NextTokens, max_depth: int, max_size: int, context: int
    ) -> None:
        self.next_tokens = next_tokens
        self.max_depth = max_depth
        self.max_size = max_size
        self.context = context  # the tokens before the draft, which every node attends to
        self.root = Node((), 1.0)
        self.nodes: list[Node] = []  # without the root; a parent comes before its children

    @property
    def expected_tokens(self) -> float:
        """How many of its tokens are accepted, on average."""
        return sum(node.survival for node in self.nodes)


def grow(trees: Sequence[DraftTree], admit: Callable[[DraftTree, float], bool]) -> None:
    """Add tokens to `trees`, the likeliest first, until `admit(tree, survival)` refuses one."""
    heap: list[tuple[float, int, DraftTree, Node, int]] = []
    order = itertools.count()  # breaks ties

    def expand(tree: DraftTree, node: Node) -> None:
        if len(node.path) >= tree.max_depth or len(tree.nodes) >= tree.max_size:
            return
        for token, probability in tree.next_tokens(node.path):
            survival = node.survival * probability
            if survival >= _MIN_SURVIVAL:
                heapq.heappush(heap, (-survival, next(order), tree, node, token))

    for tree in trees:
        expand(tree, tree.root)
    while heap:
        negated_survival, _, tree, parent, token = heapq.heappop(heap)
        if len(tree.nodes) >= tree.max_size or token in parent.children:
            continue
        if not admit(tree, -negated_survival):
            return
        node = parent.children[token] = Node((*parent.path, token), -negated_survival, parent)
        tree.nodes.append(node)
        expand(tree, node)
