"""What is decided before a kernel starts: its tile sizes, and the tables that list the tiles to visit."""
