import sys

from megattn.cli import main

sys.exit(main())
