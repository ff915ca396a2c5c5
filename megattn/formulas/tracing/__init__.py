"""Traces FlexAttention's mask_mod and score_mod functions into formulas, afresh in each call.

`values` runs the user's function on stand-ins, `operations` says what each torch function means, `record` notes what
each value depends on, and `binding` hands the parts that read captured tensors to `grid`, which runs them in torch.
"""
