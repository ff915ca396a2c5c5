"""Traces FlexAttention's mask_mod and score_mod functions into formulas, afresh in each call.

`values` defines the stand-ins on which the user's function runs, `operations` translates each torch function, and
`record` notes what each value depends on. `binding` drives the trace, and hands the parts that read captured tensors to
`grid`, which computes them in torch.
"""
