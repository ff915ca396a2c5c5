"""Times a whole training step with a shared prompt, beside the stock model with that prompt repeated.

python scripts/time_shared_prompt.py [MODEL]
"""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

import megattn

PROMPT, COMPLETIONS, EACH, TARGET = 512, 8, 64, 3.0


def step(model: nn.Module, score: Callable[[], Tensor]) -> tuple[float, Tensor, Tensor]:
    """Returns the best of two times, the log-probabilities and the gradients. The rate of 0 keeps the weights."""
    optimizer, times = torch.optim.AdamW(model.parameters(), lr=0.0), []
    for _ in range(2):
        start = time.process_time()
        optimizer.zero_grad()
        (scores := score()).mean().backward()
        optimizer.step()
        times.append(time.process_time() - start)
    return min(times), scores.detach(), torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> int:
    torch.set_num_threads(1)
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    with open(copy.__file__, encoding="utf-8") as file:
        text = transformers.AutoTokenizer.from_pretrained(name)(file.read(), return_tensors="pt").input_ids[0]
    prompt, answers = text[:PROMPT].expand(COMPLETIONS, -1), text[PROMPT:][: COMPLETIONS * EACH].view(-1, EACH)
    tokens, swapped = torch.cat([prompt, answers], 1), megattn.swap_attention(copy.deepcopy(stock))

    def repeated() -> Tensor:
        logits: Tensor = stock(tokens[:, :-1], logits_to_keep=EACH, use_cache=False).logits
        return logits.log_softmax(2).gather(2, answers[..., None])[..., 0]

    ours, theirs = step(swapped, lambda: megattn.log_probs(swapped, tokens, last=EACH)), step(stock, repeated)
    errors = [float((a - b).abs().max() / b.abs().max()) for a, b in zip(ours[1:], theirs[1:], strict=True)]
    print(f"Shared {ours[0]:.1f} s, repeated {theirs[0]:.1f} s: {theirs[0] / ours[0]:.2f}x, for a target of {TARGET}x")
    print(f"Log-probabilities differ by {errors[0]:.0e} of the largest, and gradients by {errors[1]:.0e}")
    return int(theirs[0] < TARGET * ours[0] or max(errors) > 1e-3)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
