"""The trainer behind `megattn train`. Its interface is the command line and the config format, not these modules."""
