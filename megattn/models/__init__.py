"""What the trainer needs of a model, its own GPT, their config, and the reading of their weights from files."""
