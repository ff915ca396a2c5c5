"""The fix that most refusals name."""

KEEP_IT = "keep the module, and give it our kernel with megattn.swap_attention"
