from megattn.parallel.layout.xla import XlaLayout
