"""Hugging Face transformers. Only `family` can be imported where that library is absent.

The swap starts in `family`, and `from_transformers` in `convert`. `config`, `weights` and `export` translate the GPT.
`trained` makes a class the trainer's model, from what `trial` finds out about it.
"""

IMPLEMENTATION = "megattn"  # the name under which transformers knows this attention
