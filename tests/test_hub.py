"""Models by their hub id, through the real `huggingface_hub` and a hub of our own."""

import shutil

import peft
import pytest
from generating import generated
from gguf_models import write
from huggingface_hub import constants
from test_checkpoints import oddly_named_shards, pickled
from toys import FIXTURES, edit_json, greedy

import dspark
from dspark._generation.llm import pipeline_of

NAME = "owner/model"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A model to publish, whose end token is the second that it writes."""
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=tokens(tiny_folder)[1])
    return folder


def tokens(model, **options):
    return dspark.LLM(model, **{"drafter": None, **options}).generate([1, 2, 3], greedy(4))[0].token_ids


def test_a_download_that_failed_in_part_is_never_taken_for_whole(local_hub, folder, monkeypatch):
    local_hub.publish(NAME, folder)
    local_hub.failing.add("generation_config.json")
    with pytest.raises(dspark.Error, match="only in part"):
        tokens(NAME)
    with monkeypatch.context() as offline, pytest.raises(dspark.Error, match="only in part"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        tokens(NAME)
    local_hub.failing.clear()
    assert len(tokens(NAME)) == 2


def test_a_cached_model_is_refreshed_and_a_revision_pins_it(local_hub, folder, tiny_folder):
    first = local_hub.publish(NAME, folder)
    assert len(tokens(NAME)) == 2
    local_hub.publish(NAME, tiny_folder)
    local_hub.publish(NAME, folder, "v1")
    assert [len(tokens(NAME, revision=revision)) for revision in (None, "v1", first)] == [4, 2, 2]


def test_a_failed_update_leaves_the_cached_model_usable(local_hub, folder, tiny_folder, monkeypatch):
    local_hub.publish(NAME, folder)
    assert len(tokens(NAME)) == 2
    local_hub.publish(NAME, tiny_folder)
    local_hub.failing.add("generation_config.json")
    with pytest.warns(UserWarning, match="the cached version is used"):
        assert len(tokens(NAME)) == 2
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert len(tokens(NAME)) == 2
    local_hub.failing.clear()
    assert len(tokens(NAME)) == 4


def test_a_cached_model_loads_offline_and_in_silence(local_hub, folder, monkeypatch, capfd):
    local_hub.publish(NAME, folder)
    expected = tokens(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    capfd.readouterr()
    assert tokens(NAME) == expected
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("save", [oddly_named_shards, pickled])
def test_the_weights_are_fetched_whatever_their_names(local_hub, tiny, tmp_path, save):
    save(tiny("llama"), tmp_path / "model")
    local_hub.publish(NAME, tmp_path / "model")
    assert tokens(NAME) == tokens(tmp_path / "model")


def test_only_what_is_read_is_fetched(local_hub, folder, smol_folder):
    needed = {file.name for file in folder.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "own.py", "onnx/config.json", "merges.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    shutil.copy(smol_folder / "tokenizer.json", folder)
    local_hub.publish(NAME, folder)
    dspark.LLM(NAME, drafter=None)
    assert set(local_hub.downloaded) == needed | {"tokenizer.json"}


def test_a_tokenizer_without_tokenizer_json_is_fetched_and_no_weights_with_it(local_hub, folder, tiny_folder):
    (folder / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    local_hub.publish(NAME, folder)
    assert dspark.LLM(tiny_folder, tokenizer=NAME, drafter=None).tokenizer.encode("aba") == [2, 0]
    assert "model.safetensors" not in local_hub.downloaded


def test_an_adapter_brings_its_base_model_at_the_revision_that_it_names(local_hub, tiny, tiny_folder, tmp_path):
    model = peft.get_peft_model(
        tiny("qwen3", head_dim=16), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=NAME, revision="v1")
    local_hub.publish("owner/adapter", tmp_path / "adapter")
    with pytest.raises(dspark.Error, match=f"base model cannot be found.*{NAME}"):
        tokens("owner/adapter")
    local_hub.publish(NAME, tiny_folder, "v1")
    expected = generated(model, [1, 2, 3], 4)
    assert tokens("owner/adapter") == expected != tokens(tiny_folder)


def test_a_drafter_by_id(local_hub, tiny_folder):
    local_hub.publish("owner/drafter", FIXTURES / "qwen3-markov")
    assert tokens(tiny_folder, drafter="owner/drafter") == tokens(tiny_folder)
    assert sorted(local_hub.downloaded) == ["config.json", "model.safetensors"]


def test_what_does_not_exist_is_named(local_hub, folder, tiny):
    local_hub.publish(NAME, folder)
    for model, revision, message in [
        ("owner/other", None, "there is no model 'owner/other'"),
        (NAME, "v9", "has no revision 'v9'"),
        (folder, "v1", "a folder, which has no revisions"),
        (tiny("llama"), "v1", "a loaded model has no revisions"),
        ("~nobody-has-this-name/x", None, "neither a folder nor a Hugging Face id"),
    ]:
        with pytest.raises(ValueError, match=message):
            dspark.LLM(model, revision=revision)


@pytest.fixture
def gguf_repository(tiny, tmp_path):
    """Files named as quantisers name them. Each model's context is its place in the list, plus 100."""
    folder = tmp_path / "repository"
    (folder / "Q8_0").mkdir(parents=True)
    names = [
        "m-Q4_K_M",
        "m-UD-Q4_K_M",
        "m.q4_0",
        "m-Q4_0_4_4",
        "m-BF16",
        "m-F16",
        "mmproj-F16",
        "Q8_0/m-Q8_0",
        "._m-F16",
    ]
    for index, name in enumerate(names):
        model = tiny("llama", num_hidden_layers=1, max_position_embeddings=100 + index)
        write(model, folder / f"{name}.gguf", split_max_tensors=8 if "/" in name else 0)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def context_of(name, **options):
    return pipeline_of(dspark.LLM(name, drafter=None, **options)).max_context


@pytest.mark.parametrize(
    ("tag", "context", "files"),
    [
        ("Q4_K_M", 100, ["m-Q4_K_M.gguf"]),
        ("ud-q4_k_m", 101, ["m-UD-Q4_K_M.gguf"]),
        ("Q4_0", 102, ["m.q4_0.gguf"]),
        ("m-Q4_0_4_4.gguf", 103, ["m-Q4_0_4_4.gguf"]),
        ("F16", 105, ["m-F16.gguf"]),
        ("Q8_0", 107, ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_fetches_one_gguf_model_and_nothing_else(local_hub, gguf_repository, monkeypatch, tag, context, files):
    local_hub.publish(NAME, gguf_repository)
    assert context_of(f"{NAME}:{tag}") == context_of(f"{gguf_repository}:{tag}") == context
    assert sorted(local_hub.downloaded) == files
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert context_of(f"{NAME}:{tag}") == context
    with pytest.raises(dspark.Error, match="model:BF16' is not cached"):
        context_of(f"{NAME}:BF16")


def test_a_missing_or_unclear_tag_lists_the_choices(local_hub, gguf_repository, folder):
    local_hub.publish(NAME, gguf_repository)
    local_hub.publish("owner/other", folder)
    context_of(f"{NAME}:F16")
    choices = "choose one of Q8_0, BF16, F16, Q4_0_4_4, Q4_K_M, UD-Q4_K_M, q4_0, as in '.*:Q4_K_M'"
    for source in (NAME, gguf_repository):
        for tag, problem in {
            "": "7 GGUF models",
            ":Q5_K_M": "no GGUF model for 'Q5_K_M'",
            ":m": "7 .* for 'm'",
        }.items():
            with pytest.raises(ValueError, match=f"has {problem}; {choices}"):
                context_of(f"{source}{tag}")
    with pytest.raises(ValueError, match="owner/other has no GGUF files; leave out ':Q4_0'"):
        context_of("owner/other:Q4_0")
    assert local_hub.downloaded == ["m-F16.gguf"]


def test_without_a_tag_a_lone_gguf_is_taken_but_never_before_safetensors(local_hub, gguf_repository, folder, tmp_path):
    (tmp_path / "lone").mkdir()
    for destination in (folder, tmp_path / "lone"):
        shutil.copy(gguf_repository / "m-BF16.gguf", destination)
    first = local_hub.publish(NAME, tmp_path / "lone")
    assert context_of(NAME) == context_of(tmp_path / "lone") == 104
    local_hub.publish(NAME, folder)
    assert context_of(NAME) == context_of(folder) == 512
    assert context_of(f"{NAME}:BF16", revision=first) == 104
