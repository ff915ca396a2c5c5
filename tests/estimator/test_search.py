"""The search of `megattn check`, against a judge whose best config is known."""

import pytest

from megattn.estimator.step.search import ROOM, Verdict, overrides, search
from megattn.training.run_config import load_config


def start(*keys):
    return load_config("llama3_8b", ["train.accumulation_steps=4", "model.keep_attention=false", *keys]).on_devices(
        64, ""
    )


def judge(config):
    """More rows and less recomputation are faster, and take memory. Other meshes and chunks cost time."""
    rows, model = config.train.microbatch_size / 64, config.model
    kept = 3 if not model.recompute else 0.15 if model.keep_attention else 0.05
    seconds = (
        1 + 0.4 / rows - 0.1 * model.keep_attention - 0.3 * (not model.recompute) + 0.002 * config.train.loss_chunks
    )
    return Verdict(seconds * 64 / config.mesh.fsdp, rows * (kept + 0.3 / config.train.loss_chunks))


def test_a_move_that_needs_too_much_memory_is_tried_with_a_saving():
    tried, base = [], start()
    best, verdict = search(base, lambda config: tried.append(config) or judge(config))
    assert overrides(best, base) == ["train.accumulation_steps=1", "train.loss_chunks=16", "model.keep_attention=true"]
    assert verdict == judge(best) and verdict.fits
    assert len({tuple(overrides(config, base)) for config in tried}) == len(tried)
    for config in tried:  # What is printed can be pasted, and keeps the model and the batch.
        assert start(*overrides(config, base)) == config
        assert (config.mesh.size, config.train.batch_size, config.model.attention) == (64, 256, base.model.attention)


def test_it_finds_its_way_from_a_mesh_that_is_slow_and_settings_that_do_not_fit():
    base = start("mesh.fsdp=16", "mesh.context=2", "mesh.context_strategy=ring", "model.recompute=false")
    best, verdict = search(base, judge)
    assert best.mesh.fsdp == 64 and best.model.recompute and verdict.fits


def test_if_nothing_fits_it_returns_what_comes_closest():
    best, verdict = search(start(), lambda config: judge(config)._replace(hbm_share=1 + judge(config).hbm_share))
    assert not verdict.fits and best.train.loss_chunks == 16 and not best.model.keep_attention


@pytest.mark.parametrize(("free", "kept"), [(0.1, []), (0.35, ["qkv"]), (0.55, ["outputs", "qkv"])])
def test_free_memory_goes_to_what_saves_most(free, kept):
    def judge(config):
        outputs, qkv, ffn = config.model.keep_outputs, config.model.keep_qkv, config.model.keep_ffn
        is_other = (config.mesh, config.train) != (base.mesh, base.train) or not config.model.keep_attention
        seconds = 1 + is_other - 0.004 * outputs - 0.007 * qkv - 0.03 * ffn
        return Verdict(seconds, ROOM - free + 0.2 * outputs + 0.3 * qkv + ffn)

    base = start("model.keep_attention=true")
    assert overrides(search(base, judge)[0], base) == [f"model.keep_{name}=true" for name in kept]
