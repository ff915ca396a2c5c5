from megattn.masks.bands import Causal, Chunked, Prefix, Window
