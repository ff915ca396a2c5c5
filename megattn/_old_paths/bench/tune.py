from megattn.cli.tune import add_arguments, run
