"""`experiment=block_drafter`: train a `BlockDrafter` on a frozen target's own replies.

start       the new drafter, and the export that carries it
batches     the replies, cut into blocks, with the target's hidden states
objective   the drafter's pass over all blocks of a row at once, and its loss
validation  how many drafted tokens are right on held-out replies
"""
