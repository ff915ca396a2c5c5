from megattn.cli.train import add_arguments, run
