"""Reinforcement learning, as a source of batches and an objective for the one Lightning module.

`questions` finds what to ask. `rollouts` has the engine answer, and gives each reply its advantage.
`source` shares that work among the ranks, and cuts the result into micro-batches. `objective` turns
those into a policy gradient.
"""
