"""The GPT that the trainer builds, and loaders for the weights of other projects."""
