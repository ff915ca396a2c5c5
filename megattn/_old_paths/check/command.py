from megattn.cli.check import add_arguments, run
