"""What speculative decoding drafts, and how much. `decoding/speculative.py` verifies the drafts.

lookup        guesses from earlier text
draft_models  guesses from a block drafter, or from a smaller causal model
mixture       combines those guesses into calibrated probabilities
tree          grows the likeliest tree from those probabilities
costs         measures what a pass costs on this machine
planner       decides, before each pass, which drafters run and how large the trees grow
state         holds what one loaded model has learnt of all this
"""
