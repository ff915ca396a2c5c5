"""The configs that `megattn train NAME` finds by name. Installed as `megattn._configs`."""
