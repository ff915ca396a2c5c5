from megattn.cli.arguments import choose_chips
from megattn.cli.bench import add_arguments, run
