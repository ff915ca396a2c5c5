"""Tiny models of transformers' own classes, and the keys that train them."""

from survey_training import stock_model

BY_CLASS = "model.model_class=transformers:AutoModelForCausalLM"
KEYS = ["device=cpu", "data.path=varied.jsonl", "data.tokenizer=bytes", "data.seq_length=48", "output_dir=out"]
KEYS += ["sample.tokens=0", "train.steps=2", "train.batch_size=4", "train.eval_batches=1", "train.warmup_steps=0"]


def publish(family, folder="stock", **changes):
    model = stock_model(family, **{"num_hidden_layers": 2} | changes)
    model.save_pretrained(folder)
    return model
