from megattn.models.gpt import GPT, Block
