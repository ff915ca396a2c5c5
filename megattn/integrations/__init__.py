"""All that knows another project's models: how to swap their attention, and how to read and write their weights."""
