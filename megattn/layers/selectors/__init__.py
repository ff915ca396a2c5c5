"""Chooses each token's blocks of keys from the data, inside a layer."""
