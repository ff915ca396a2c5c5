"""Dense attention, written to be read. It holds every score, so its memory grows with the square of the length."""
