"""Small tools that know nothing about attention: errors, checked dataclass fields and imports."""
