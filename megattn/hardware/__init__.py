"""What is known about each TPU, how to find the one that is attached, and how to set a process up for it."""
