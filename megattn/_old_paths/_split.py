from megattn.core.split import Split
