"""Small utilities that are not specific to attention: errors, checked dataclass fields and imports."""
