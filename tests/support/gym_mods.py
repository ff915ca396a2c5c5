"""The mods of the attn-gym package for 256 tokens, by name. A score_mod is built from its tensors."""

import torch
from attn_gym import masks, mods
from attn_gym.masks import vsa

LENGTH, HEADS = 256, 2
_RANDOM = torch.Generator().manual_seed(0)
_OFFSETS = torch.tensor([0, 30, 170, 256])

MASKS = {
    "causal": masks.causal_mask,
    "sliding_window": masks.generate_sliding_window(20),
    "dilated_sliding_window": masks.generate_dilated_sliding_window(40, 3),
    "global_sliding_window": masks.generate_global_sliding_window(9, torch.arange(LENGTH) % 100 == 0),
    "prefix_lm": masks.generate_prefix_lm_mask(33),
    "batchify": masks.batchify_mask_mod(masks.causal_mask, 48),
    "block_diffusion": masks.generate_block_diffusion_mask(128, 12),
    "document": masks.generate_doc_mask_mod(masks.generate_prefix_lm_mask(5), _OFFSETS),
    "packed_causal_document": masks.generate_packed_causal_doc_mask_mod(_OFFSETS),
    "shared_prefix": masks.generate_shared_prefix_mask_mod(_OFFSETS, torch.tensor([0, 0, 0])),
    "flamingo": masks.generate_vision_cross_attention_mask_mod(torch.tensor([[3, 90], [90, 250]]), 128),
    "jetspec_tree": masks.generate_jetspec_tree_causal_mask_mod(0, torch.rand(256, 256, generator=_RANDOM) < 0.1),
    "jetspec_training": masks.generate_jetspec_training_mask_mod(16, 10),
    "natten": masks.generate_natten(16, 16, 5, 3),
    "tiled_natten": masks.generate_tiled_natten(16, 16, 5, 5, 4, 4),
    "morton_natten": masks.generate_morton_natten(16, 16, 3, 3),
    "sta_2d": masks.generate_sta_mask_mod_2d((12, 18), (6, 9), (3, 3), 30),
    "sta_3d": masks.generate_sta_mask_mod_3d((6, 6, 6), (4, 2, 6), (2, 2, 2), 30),
    "svg_spatial": masks.generate_spatial_head_mask_mod(6, 10, 25, round_width=16),
    "svg_temporal": masks.generate_temporal_head_mask_mod(6, 10, 25),
    "vsa_padding": vsa.generate_vsa_padding_mask_mod(torch.tensor([64, 10, 33, 1]), 64),
}

SCORES = {
    "alibi": ({}, lambda: mods.generate_alibi_bias(HEADS)),
    "softcap": ({}, lambda: mods.generate_tanh_softcap(2)),
    "activation": ({}, mods.generate_activation_score_mod),
    "sandwich": ({}, lambda: mods.generate_sandwich_bias(HEADS, LENGTH, 16)),
    "graphormer_spatial": (
        {
            "spatial_bias": torch.randn(HEADS, 7, generator=_RANDOM),
            "distances": torch.randint(7, (1, LENGTH, LENGTH), generator=_RANDOM),
        },
        mods.generate_graphormer_spatial_bias,
    ),
    "graphormer_edge": (
        {
            "edge_bias": torch.randn(HEADS, 2, 5, generator=_RANDOM),
            "path_edge_types": torch.randint(5, (1, LENGTH, LENGTH, 2), generator=_RANDOM),
            "path_lengths": torch.randint(3, (1, LENGTH, LENGTH), generator=_RANDOM),
        },
        mods.generate_graphormer_edge_bias,
    ),
}

_ROPE = torch.zeros(1, HEADS, LENGTH, 4)
REFUSED = {
    "dot works on a whole row": {"score_mod": mods.generate_mla_rope_score_mod(_ROPE, _ROPE, 1)},
    "unsqueeze cannot be lowered|whole row": {"mask_mod": masks.generate_vsa_mask_mod(_ROPE.long(), 64)},
    "approx.tanh cannot be lowered": {"score_mod": mods.generate_tanh_softcap(2, approx=True)},
}
