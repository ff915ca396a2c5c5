"""Turns corpora into tokens, and tokens into the rows that a run trains on. `load` is the way in."""
