"""The GPT that the trainer builds, its config, and the reading of its weights from files."""
