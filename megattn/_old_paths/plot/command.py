from megattn.cli.plot import add_arguments, run
