"""Translates between the GPT and Hugging Face's models: their files, their configs and the names of their weights."""
