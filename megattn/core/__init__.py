"""The description of one attention call, which every back end shares: its settings, operands and tile tables."""
