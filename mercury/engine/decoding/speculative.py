"""Speculative decoding: a drafter guesses the next tokens, and the clean stream verifies them.

A draft is a tree. One pass feeds the last committed token and the tree, in which each token sees
its ancestors, and draws a token after each. Verification starts at the root, and follows the child
that equals the token drawn there, for as long as there is one. The last draw is kept as well, so a
pass commits at least one token.

The tree's likeliest path, its trunk, is fed first, and the other tokens are fed last as branches.
With a drafter that uses the noisy stream, a block of masks follows the trunk:

    fed        x   d1  d2 | ░   ░   ░  | b     x is the last committed token, and d1 d2 the trunk
    predicts   d1  d2  n  | -   e1  e2 | m     b is another guess at d1, and e1 e2 a next draft

A position has the same random numbers here as in autoregressive decoding. The reply is therefore
the autoregressive one, token for token, at any temperature and whatever the drafter proposes.
"""

import dataclasses
import functools
import numbers
from collections.abc import Iterable
from collections.abc import Sequence as Values
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from mercury.engine.decoding.base import Decoder, DecodingSetup, Plan, Result, Sampler
from mercury.engine.decoding.constrained import GrammarConstraint
from mercury.engine.drafting.draft_models import DraftRequest, Guesser
from mercury.engine.drafting.tree import DraftTree, Node, Path
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.engine.kv_cache.spans import PassInput
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.kernels.paging import TREE_BITS

# A block of masks is denoised in vain unless the whole trunk before it is accepted. So such a trunk
# ends where a rejection becomes more likely than not.
_MIN_TRUNK_SURVIVAL = 0.5


class Proposal(NamedTuple):
    """A drafter's guess at the tokens that follow the committed ones."""

    tokens: Values[int] = ()
    # For each token, the probability that it is accepted if all before it are. None is 1 for all.
    probabilities: Values[float] | None = None


class Drafter(Sampler):
    """Proposes tokens for speculative decoding. A wrong proposal costs time and never quality.

    A subclass defines `propose` for a chain, or `next_tokens` for a tree. With
    `uses_noisy_stream`, each pass also denoises a block of masks after the draft, and `observe` is
    shown its predictions.
    """

    matches_autoregressive = True
    uses_noisy_stream = False
    follows_grammar = True
    # It takes guesses from a draft model and from the noisy stream, where they exist and pay.
    uses_networks: ClassVar[bool] = False

    setup: DecodingSetup
    draft_model: Guesser | None = None  # for the present draft, if the draft model has run
    _chain: tuple[int, Proposal] | None = None  # with the length of the text that it follows

    @classmethod
    def ignored_options(cls) -> set[str]:
        return super().ignored_options() - {"draft_tokens"}

    @classmethod
    def add_to_registry(cls) -> None:
        if cls.propose is Drafter.propose and cls.next_tokens is Drafter.next_tokens:
            raise MercuryError(f"{cls.__name__} needs a method 'propose' or 'next_tokens'")
        super().add_to_registry()

    def decoder(self) -> Decoder:
        return SpeculativeDecoder(self)

    def propose(self, sequence: Sequence) -> Proposal:
        """Return a guess at what follows `sequence.tokens[:sequence.num_committed]`.

        At most `block_size - 1` of its tokens are verified.
        """
        return Proposal()

    def next_tokens(self, sequence: Sequence, path: Path) -> Iterable[tuple[int, float]]:
        """Return tokens that may follow the committed ones and then the drafted tokens of `path`.

        Each comes with its probability of being drawn there. This is called first for the empty
        path, and then for each token that joins the tree.
        """
        if self._chain is None or self._chain[0] != sequence.num_committed:
            self._chain = sequence.num_committed, self.propose(sequence)
        tokens, probabilities = self._chain[1]
        if probabilities is not None and len(probabilities) != len(tokens):
            raise MercuryError(f"sampler={self.name} must propose one probability for each token")
        depth = len(path)
        if depth == len(tokens):
            return []
        return [(tokens[depth], 1.0 if probabilities is None else probabilities[depth])]

    def observe(self, sequence: Sequence, result: Result, all_accepted: bool) -> None:
        """Learn from a pass, after its tokens have been committed and before the next draft.

        `result` covers the trunk and any block of masks, and `all_accepted` refers to the trunk.
        """


class _Placed(NamedTuple):
    """Where a node of the tree is in a pass."""

    input_index: int  # among the tokens of the pass's input
    row: int  # of the result, which holds the token that was drawn after the node


class SpeculativeDecoder(Decoder):
    """The one verifier, which serves every drafter.

    Before each pass, the `DraftPlanner` calls `start_draft`, grows `tree` and calls `finish_draft`.
    """

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._error: MercuryError | None = None
        self._last_hidden: Tensor | None = None
        self._last_pass_had_masks = False

    def _initialise(self, sequence: Sequence) -> None:
        assert sequence.options.block_size is not None
        drafter, setup = self._drafter, self.setup
        self._block_size = sequence.options.block_size
        self._constraint = GrammarConstraint.of(sequence)
        self.has_draft_model = drafter.uses_networks and setup.drafting.draft_model is not None
        if self.has_draft_model and sequence.options.cache != "exact":
            raise MercuryError("a draft model reads the KV cache, so it cannot go with cache=none")
        may_denoise = drafter.uses_networks and setup.diffusion.can_verify
        self.noisy_block_size = self._block_size if may_denoise or drafter.uses_noisy_stream else 0
        self.can_use_networks = self.has_draft_model or may_denoise
        drafter.setup = setup
        drafter.start(sequence)
        self.start_draft(sequence, uses_networks=False)
        self.finish_draft(sequence)

    def max_unquantised_tokens(self, sequence: Sequence) -> int:
        # A window still holds the tokens that the last pass accepted, and then the whole draft.
        draft = 2 * self._block_size
        if not self.setup.quantises_cache:
            draft = max(draft, TREE_BITS)
        return self._block_size + draft + 1

    def start_draft(self, sequence: Sequence, uses_networks: bool) -> None:
        """Begin an empty `tree`, within the limits of this sequence."""
        start, draft_tokens = sequence.num_committed, sequence.options.draft_tokens
        # The pass draws one token after the draft, and the reply must have room for it.
        depth = (
            min(sequence.eos_position, sequence.max_length, start + self._block_size) - start - 1
        )
        # A tree mask reaches this far, and the pages are those of the canvas.
        self._room = min(sequence.canvas_end - start, TREE_BITS)
        if self.setup.quantises_cache:
            # Later pages read this one in its quantised form, which a draft's keys do not have.
            depth = min(depth, PAGE - 1 - start % PAGE)
            self._room = min(self._room, 2 * self._block_size)
        size = max(self._room, depth) if draft_tokens is None else draft_tokens
        self.tree = DraftTree(functools.partial(self._next_tokens, sequence), depth, size, start)
        has_masks = uses_networks or self._drafter.uses_noisy_stream
        self.num_masks = self.noisy_block_size if has_masks else 0
        self.networks_guessed = self._last_pass_had_masks
        self._drafter.draft_model = None

    def draft_request(self, sequence: Sequence) -> DraftRequest | None:
        """Return what the draft model needs, or None if it cannot draft for this sequence now."""
        table, start, depth = sequence.block_table, sequence.num_committed, self.tree.max_depth
        if not (self.has_draft_model and table.pages and depth) or self._last_hidden is None:
            return None
        return DraftRequest(table, sequence.tokens[:start], self._room, depth, self._last_hidden)

    def take_guesser(self, guesser: Guesser) -> None:
        self._drafter.draft_model = guesser
        self.networks_guessed = True

    def finish_draft(self, sequence: Sequence) -> None:
        """Lay `tree` out on the canvas, where it stays masked."""
        start, node = sequence.num_committed, self.tree.root
        placed = {node: _Placed(start - 1, 0)}
        tokens: list[int] = []
        while node.children:
            node = next(iter(node.children.values()))
            if self.num_masks and node.survival < _MIN_TRUNK_SURVIVAL:
                break
            placed[node] = _Placed(start + len(tokens), len(placed))
            tokens.append(node.path[-1])
        self._trunk_length = len(tokens)
        self.num_masks = min(self.num_masks, sequence.canvas_end - start - len(tokens))
        if self.num_masks:
            assert sequence.mask_token_id is not None
            tokens += [sequence.mask_token_id] * self.num_masks
        # The first mask stands where the clean stream predicts, so it has no row in the result.
        self._num_unbranched_rows = max(len(tokens), self._trunk_length + 1)

        self._branches: list[Node] = []
        for node in self.tree.nodes:
            if node not in placed and len(tokens) < self._room:
                row = self._num_unbranched_rows + len(self._branches)
                placed[node] = _Placed(start + len(tokens), row)
                self._branches.append(node)
                tokens.append(node.path[-1])
        self._placed = placed
        self._input_end = start + len(tokens)
        if tokens:
            sequence.tokens[start : self._input_end] = tokens

    def plan(self, sequence: Sequence) -> Plan:
        start, placed, branches = sequence.num_committed, self._placed, self._branches
        pass_input = PassInput(
            sequence.tokens[: self._input_end],
            num_final_tokens=start,
            num_draft_tokens=self._trunk_length,
            use_cache=sequence.options.cache == "exact",
            branch_parents=tuple(
                placed[node.parent].input_index for node in branches if node.parent
            ),
            has_draft_model=self.has_draft_model,
        )
        # A clean token predicts the position after its own, and a mask predicts its own.
        positions = list(range(start, start + self._num_unbranched_rows))
        predicted_from = [x - 1 if x <= start + self._trunk_length else x for x in positions]
        positions += [start + len(node.path) for node in branches]
        predicted_from += [placed[node].input_index for node in branches]
        query = self.query(sequence, np.array(positions))
        query.predicted_from = np.array(predicted_from)
        paths, trunk_end = [node.path for node in placed], self._trunk_length + 1
        of_masks = [paths[self._trunk_length]] * (self._num_unbranched_rows - trunk_end)
        query.paths = paths[:trunk_end] + of_masks + paths[trunk_end:]
        return Plan(pass_input, [query])

    def update(self, sequence: Sequence, result: Result) -> None:
        if self._error is not None:
            raise self._error
        drawn, placed = result.tokens.tolist(), self._placed
        path = [self.tree.root]
        while (child := path[-1].children.get(drawn[placed[path[-1]].row])) in placed:
            path.append(child)
        rows = [placed[node].row for node in path]
        new_tokens = [drawn[row] for row in rows]
        if self._constraint is not None:
            new_tokens = self._constraint.legal_prefix(sequence, _rows_of(result, rows))
            del path[len(new_tokens) :], rows[len(new_tokens) :]
        index = np.array(rows)
        sequence.write(
            result.positions[index],
            np.array(new_tokens),
            result.unmasked[index],
            result.confidence[index],
        )
        # Of overlapping stop strings, autoregressive decoding meets the one that ends first.
        ends = (result.positions[index] + 1).tolist()
        for end in ends if sequence.options.stop else ends[-1:]:
            sequence.commit(end)
            if sequence.finish_reason:
                return
        # The pass has written the keys of the accepted tokens. The last token has not been fed.
        branches = [
            placed[x].input_index for x in path if placed[x].row >= self._num_unbranched_rows
        ]
        sequence.block_table.keep_draft_keys(sequence.num_committed - 1, branches)
        if self.has_draft_model:
            self._last_hidden = result.batch_prediction.hidden[result.rows.start + rows[-1]]
        self._last_pass_had_masks = self.num_masks > 0
        all_accepted = len(path) - len(branches) > self._trunk_length
        if self._branches:
            result = _first_rows_of(result, self._num_unbranched_rows)
        self._drafter.observe(sequence, result, all_accepted)

    def _next_tokens(self, sequence: Sequence, path: Path) -> list[tuple[int, float]]:
        """Return the drafter's tokens, checked. An error fails this sequence alone, in `update`."""
        vocab_size, end_ids = self.setup.model.vocab_size, sequence.request.end_ids
        try:
            candidates = list(self._drafter.next_tokens(sequence, path))
            for token, _ in candidates:
                if not (isinstance(token, int | numbers.Integral) and 0 <= token < vocab_size):
                    raise MercuryError(
                        f"sampler={self._drafter.name} proposed {token!r}, which is no token id in"
                        f" [0, {vocab_size})"
                    )
        except MercuryError as error:
            self._error = error
            return []
        # Nothing follows an end token, so verifying one would gain nothing.
        return [
            (int(token), probability) for token, probability in candidates if token not in end_ids
        ]


def _first_rows_of(result: Result, count: int) -> Result:
    rows = slice(result.rows.start, result.rows.start + count)
    return _with_arrays_at(result, slice(count))._replace(rows=rows)


def _rows_of(result: Result, rows: list[int]) -> Result:
    prediction = result.prediction().rows(rows)
    chosen = _with_arrays_at(result, rows)
    return chosen._replace(batch_prediction=prediction, rows=slice(0, len(rows)))


def _with_arrays_at(result: Result, rows: slice | list[int]) -> Result:
    query = result.query
    query = dataclasses.replace(
        query,
        positions=query.positions[rows],
        predicted_from=query.predicted_from[rows],
        seeds=query.seeds[rows],
        paths=None,
    )
    return result._replace(
        query=query,
        tokens=result.tokens[rows],
        unmasked=result.unmasked[rows],
        confidence=result.confidence[rows],
    )
