"""Describes each TPU generation, detects the attached chip, and sets a process up to use it."""
