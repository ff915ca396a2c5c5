from megattn.parallel.layout.dtensor import DTensorLayout
