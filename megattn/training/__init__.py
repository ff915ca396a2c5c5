"""The trainer behind `megattn train`. Its interface is the command line and the config format, not these modules."""

from megattn.common.old_paths import old_paths

__path__.append(old_paths(__name__))
