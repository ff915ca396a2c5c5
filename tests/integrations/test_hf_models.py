"""Hugging Face models as people hold them, read into the GPT and compared with transformers."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants
from published_models import (
    CASES,
    GEMMA3,
    SIZES,
    TOKENS,
    edit_json,
    gap,
    logits,
    publish,
    randomized,
    settings_of,
    started_from,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

from megattn.checkpoint import open_pretrained
from megattn.common.errors import InputError
from megattn.models import weights
from megattn.training.run_config import load_config


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    return folder, publish(folder, dtype=torch.bfloat16, shard="30KB")


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded[0], tmp_path / "model")


def edit_tensors(folder, edit):
    path = next(iter(sorted(folder.glob("*.safetensors"))))
    save_file(edit({name: x.clone() for name, x in load_file(path).items()}), path)


@pytest.mark.parametrize("case", CASES)
def test_each_family_gives_transformers_logits_in_both_spellings(case, tmp_path, record_property):
    theirs = publish(tmp_path, case)
    record_property("error", error := gap(started_from(tmp_path), theirs))
    assert error < 2e-4
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    new = load_config("tiny", [f"model.init_from={tmp_path}"]).model
    (tmp_path / "config.json").write_text(json.dumps(settings_of(case)))
    assert load_config("tiny", [f"model.init_from={tmp_path}"]).model == new


@pytest.mark.parametrize(
    ("case", "override"),
    [("llama", "attention.rope_scaling=null"), ("gemma3", "layer_pattern.0.window_size=[5,0]")],
)
def test_an_override_changes_the_model_and_the_comparison_notices(case, override, tmp_path):
    theirs = publish(tmp_path, case)
    assert gap(started_from(tmp_path, f"model.{override}"), theirs) > 0.02


def test_bfloat16_shards_are_read_in_many_slabs_and_in_any_box(sharded, monkeypatch):
    folder, theirs = sharded
    monkeypatch.setattr(weights, "CHUNK_ELEMENTS", 7 * 32)
    assert len(list(folder.glob("*.safetensors"))) > 3
    ours = started_from(folder)
    assert gap(ours, theirs) < 2e-4

    name = "blocks.1.attention.linear_qkv.weight"
    box = open_pretrained(str(folder)).weights.fill(name, torch.empty(70, 9), (27, 20))
    assert box.equal(ours.get_parameter(name)[27:97, 20:29])


@pytest.mark.parametrize("old_names", [True, False])
def test_gemma_3_with_images_gives_its_language_model(old_names, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = json.loads(json.dumps(SIZES | GEMMA3))
    config = Gemma3Config(text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4})
    config.mm_tokens_per_image = 4
    theirs = randomized(Gemma3ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path, save_original_format=old_names)
    assert ("language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")) == old_names
    assert gap(started_from(tmp_path), theirs) < 2e-4


def test_a_tied_model_may_be_untied_grown_or_saved_without_its_head(tmp_path):
    theirs = publish(tmp_path, "qwen3")
    ours = started_from(tmp_path, "model.tie_embeddings=false", "model.vocab_size=300")
    got, want = logits(ours), logits(theirs)
    assert ours.head is not None
    torch.testing.assert_close(got, torch.cat([want, want.mean(-1, True).expand(-1, -1, 40)], -1), atol=2e-4, rtol=0)
    theirs.model.save_pretrained(tmp_path)
    assert gap(started_from(tmp_path), theirs) < 2e-4


def test_a_stored_head_that_differs_from_a_tied_embedding_is_not_dropped(tmp_path):
    theirs = publish(tmp_path, "qwen3")
    edit_tensors(tmp_path, lambda x: x | {"lm_head.weight": x["model.embed_tokens.weight"].clone()})
    assert gap(started_from(tmp_path), theirs) < 2e-4
    edit_tensors(tmp_path, lambda x: x | {"lm_head.weight": -x["lm_head.weight"]})
    with pytest.raises(InputError, match=r"would be lost: set model\.tie_embeddings=false"):
        started_from(tmp_path)
    ours = started_from(tmp_path, "model.tie_embeddings=false")
    assert gap(ours, AutoModelForCausalLM.from_pretrained(tmp_path), TOKENS) < 2e-4


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.5}}),
        ("gemma2", {"use_bidirectional_attention": True}),  # Its own mask stays causal.
    ],
)
def test_a_setting_that_the_gpt_lacks_gives_the_stock_logits_through_the_class(case, changes, tmp_path):
    publish(tmp_path, case)
    edit_json(tmp_path / "config.json", **changes)
    ours = started_from(tmp_path)
    assert ours.config.transformers and gap(ours, AutoModelForCausalLM.from_pretrained(tmp_path)) < 2e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, "mlp.down_proj.weight, for which MixtralForCausalLM has no place"),
        ({"quantization_config": {"quant_method": "awq"}}, "it is quantized"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "names code of its own"),
        ({"mlp_bias": True}, "lacks the tensor model.layers.0.mlp.down_proj.bias"),
        ({"partial_rotary_factor": 0.5}, "LlamaForCausalLM cannot be trained, since a trial run fails"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "Gemma3ForCausalLM cannot be trained"),
        ({"is_causal": False}, "LlamaForCausalLM cannot be trained"),
        ({"hidden_size": "wide"}, "transformers rejects its config.json.*hidden_size"),
        ({"intermediate_size": 48}, r"gate_proj.weight in .* is \[40, 32\], but its config.json needs \[48, 32\]"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "has the tensor model.layers.2"),
        ({"model_type": "megattn", "format_version": 2}, "format_version is 2.*upgrade"),
        ({"model_type": "megattn", "format_version": 1, "gpt": {"attention": {"mask_mod": "a.py:f"}}}, "would run"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_with_the_cause(changes, message, folder):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        started_from(folder)


def only_pickles(folder):
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")


def adapter(folder):
    (folder / "config.json").unlink()
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')


def second_shard(folder):
    return next(folder.glob("model-00002-*"))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda x: second_shard(x).unlink(), "lacks the shard model-00002-of-"),
        (lambda x: second_shard(x).write_bytes(second_shard(x).read_bytes()[:-9]), "model-00002-.* is cut short"),
        (lambda x: second_shard(x).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda x: edit_tensors(x, lambda t: {k: v.to(torch.int8) for k, v in t.items()}), "quantized to I8"),
        (lambda x: edit_tensors(x, lambda t: {k: v / 0 for k, v in t.items()}), "is not finite"),
        (lambda x: (x / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda x: (x / "config.json").unlink(), "has no config.json and no checkpoint"),
        (only_pickles, "only as pickles"),
        (adapter, "is an adapter for some/base"),
    ],
)
def test_a_broken_folder_is_refused_by_name(harm, message, folder):
    harm(folder)
    with pytest.raises(InputError, match=message):
        started_from(folder)


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    """A stand-in for the Hub on 127.0.0.1, which has one open model and one gated one. Yields the files it sent."""
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            model, name = self.path.removeprefix("/team/").partition("/")[0], self.path.rpartition("/")[2]
            path = sharded[0] / name
            fault = {"open": None if path.is_file() else "EntryNotFound", "gated": "GatedRepo"}.get(
                model, "RepoNotFound"
            )
            content = b"" if fault else path.read_bytes()
            self.send_response({None: 200, "GatedRepo": 403}.get(fault, 404))
            tag = hashlib.sha256(content).hexdigest()
            headers = {"X-Repo-Commit": "a" * 40, "ETag": tag, "X-Error-Code": fault, "Content-Length": len(content)}
            for key, value in headers.items():
                if value is not None:
                    self.send_header(key, value)
            self.end_headers()
            if self.command == "GET" and not fault:
                sent.append(name)
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield sent
        server.shutdown()


def test_a_name_downloads_its_config_first_and_its_weights_only_to_train(hub, sharded, monkeypatch):
    assert load_config("tiny", ["model.init_from=team/open"]).model.num_layers == 3
    assert hub == ["config.json"]
    assert gap(started_from("team/open"), sharded[1]) < 2e-4
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert gap(started_from("team/open"), sharded[1]) < 2e-4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("team/gated", "model.init_from: team/gated is a gated model: accept its terms.*HF_TOKEN"),
        ("team/opne", "model.init_from: team/opne is no folder here, and no model.*check its spelling"),
        ("./no/such/folder", "no/such/folder is no folder here"),
        ("memory://nothing", "holds no checkpoint"),
    ],
)
def test_a_gated_or_misspelt_name_is_explained(name, message, hub):
    with pytest.raises(InputError, match=message):
        load_config("tiny", [f"model.init_from={name}"])
