from megattn.cli.doctor import add_arguments, run
