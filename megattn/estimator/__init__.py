"""Estimates time and memory on an absent TPU. `kernel` does so for one attention call, and `step` for a whole step."""
