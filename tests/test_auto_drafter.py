"""What `drafter="auto"` chooses."""

import json
import shutil

import pytest
from gguf_models import write
from huggingface_hub import constants
from toys import FIXTURES, drafter_parts, edit_json, greedy, save_drafter, tokenizer_of

import dspark
from dspark._loading import choice, known_models
from dspark._loading.known_models import KNOWN_MODELS, Sizes, recognize

PUBLISHED, SMALLER = "deepseek-ai/dspark_qwen3_4b_block7", "Qwen/Qwen3-0.6B"
UNKNOWN = Sizes(48, 6, 160)


@pytest.fixture
def qwen(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "Qwen3-4B")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen3-4B", "Qwen/Qwen3-4B"),
        ("qwen3-4b-Q4_K_M.gguf", "Qwen/Qwen3-4B"),
        ("Qwen_Qwen3-14B-GGUF:Q8_0", "Qwen/Qwen3-14B"),
        ("models--Qwen--Qwen3-1.7B", "Qwen/Qwen3-1.7B"),
        ("Meta Llama 3.1 8B Instruct", "meta-llama/Llama-3.1-8B-Instruct"),
        ("Qwen2.5-Coder-7B", "Qwen/Qwen2.5-Coder-7B-Instruct"),
        ("Qwen3.5-4B", "Qwen/Qwen3.5-4B"),
        ("LFM2.5-1.2B-Instruct-Q4_K_M.gguf", "LiquidAI/LFM2.5-1.2B-Instruct"),
        ("LFM2-2.6B", None),
        ("Qwen3.5-2B", None),
        ("Qwen3-0.6B", None),
        ("Qwen3-40B", None),
    ],
)
def test_a_model_is_known_by_its_name(name, expected):
    known = recognize([name], UNKNOWN)
    assert (known and known.id) == expected


def test_sizes_count_for_more_than_a_name():
    assert recognize(["model.gguf"], Sizes(2048, 24, 49_152)).id == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert recognize(["distilled-from-Qwen3-14B"], Sizes(2560, 36, 151_936)).id == "Qwen/Qwen3-4B"
    assert "Coder" in recognize(["my-qwen2.5-coder-7b"], Sizes(3584, 28, 152_064)).id
    assert all(recognize([known.id], known.sizes) == known for known in KNOWN_MODELS)


@pytest.mark.parametrize(
    ("name", "sizes", "expected"),
    [
        ("gemma-3-12b-it-Q4_0.gguf", Sizes(3840, 48, 262_144), "google/gemma-3-12b-it"),
        ("model.gguf", Sizes(3840, 48, 262_144), "google/gemma-4-12B-it"),
        ("Qwen3.8-27B-Q4_K_M.gguf", Sizes(5120, 64, 248_320), "Qwen/Qwen3.8-27B"),
        ("Qwen3-Coder-30B-A3B", Sizes(2048, 48, 151_936), "Qwen/Qwen3-Coder-30B-A3B-Instruct"),
        ("LFM2-1.2B-RAG", Sizes(2048, 16, 65_536), "LiquidAI/LFM2-1.2B"),
    ],
)
def test_the_name_decides_between_models_of_the_same_sizes(name, sizes, expected):
    assert recognize([name], sizes).id == expected


def test_the_table_agrees_with_the_published_configs(shared):
    for file in shared.glob("configs/dspark_*.json"):
        config, target = json.loads(file.read_text()), known_models.target_of(f"deepseek-ai/{file.stem}")
        (known,) = [known for known in KNOWN_MODELS if known.id == target]
        assert known.sizes == (config["hidden_size"], config["num_target_layers"], config["vocab_size"])


def test_the_table_agrees_with_the_published_dflash2_config(shared):
    config = json.loads((shared / "configs" / "z-lab_Qwen3.8-27B-DFlash2.json").read_text())
    known = recognize([known_models.target_of("z-lab/Qwen3.8-27B-DFlash2")], UNKNOWN)
    assert known.sizes == (config["hidden_size"], config["num_target_layers"], config["vocab_size"])


def test_the_published_drafter_comes_first_and_its_download_is_announced(qwen, tiny_folder, local_hub, capsys):
    local_hub.publish(PUBLISHED, FIXTURES / "qwen3-markov")
    local_hub.publish(SMALLER, tiny_folder)
    assert dspark.LLM(qwen).drafter == PUBLISHED
    said = capsys.readouterr().err
    assert f"downloading {PUBLISHED}" in said and f"drafting with {PUBLISHED}" in said and "licence" in said
    assert dspark.LLM(qwen).drafter == PUBLISHED and "downloading" not in capsys.readouterr().err


def test_each_choice_that_cannot_be_had_gives_way_to_the_next(qwen, tiny_folder, local_hub, capsys, monkeypatch):
    with pytest.warns(UserWarning, match="only copied"):
        assert dspark.LLM(qwen).drafter == "copy"
    said = capsys.readouterr().err
    assert f"cannot draft with {PUBLISHED}" in said and f"cannot draft with {SMALLER}" in said

    local_hub.publish(SMALLER, tiny_folder)
    local_hub.publish(PUBLISHED, FIXTURES / "qwen3-markov")
    local_hub.failing.add("model.safetensors")
    with pytest.warns(UserWarning, match="only copied"):
        assert dspark.LLM(qwen).drafter == "copy"

    local_hub.failing.clear()
    dspark.LLM(qwen, drafter=SMALLER)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    llm = dspark.LLM(qwen)
    assert llm.drafter == SMALLER and llm.generate([1], greedy(30))[0].finish_reason == "length"


def test_no_weights_are_fetched_for_a_model_that_only_has_a_known_name(qwen, tiny_folder, local_hub, tmp_path):
    local_hub.publish(PUBLISHED, save_drafter(tmp_path / "misfit", *drafter_parts(160)))
    smaller = shutil.copytree(tiny_folder, tmp_path / "smaller")
    for folder, pieces in {qwen: "abc", smaller: "cba"}.items():
        tokenizer_of(pieces).save(str(folder / "tokenizer.json"))
    local_hub.publish(SMALLER, smaller)
    with pytest.warns(UserWarning, match="only copied"):
        dspark.LLM(qwen)
    assert "config.json" in local_hub.downloaded and "model.safetensors" not in local_hub.downloaded


def test_a_community_drafter_is_named_and_not_fetched(tiny_folder, local_hub, tmp_path):
    community = "rasyosef/Llama-3.2-1B-Instruct-DSpark"
    local_hub.publish(community, FIXTURES / "qwen3-markov")
    folder = shutil.copytree(tiny_folder, tmp_path / "Llama-3.2-1B-Instruct")
    with pytest.warns(UserWarning, match=f"drafter='{community}'") as caught:
        assert dspark.LLM(folder).drafter == "copy"
    assert caught[0].filename == __file__ and local_hub.downloaded == []


@pytest.mark.parametrize("where", ["card", "cards with a list", "config", "adapter", "gguf name", "gguf base"])
def test_a_model_is_known_by_what_its_files_say(tiny, qwen, tmp_path, where):
    model = shutil.copytree(qwen, tmp_path / "tuned")
    if where.startswith("card"):
        base = "Qwen/Qwen3-4B" if where == "card" else "\n- Qwen/Qwen3-4B"
        (model / "README.md").write_text(f"---\nbase_model: {base}\n---\nHello")
    elif where == "config":
        edit_json(model / "config.json", _name_or_path="Qwen/Qwen3-4B")
    elif where == "adapter":
        import peft

        model = tmp_path / "adapter"
        peft.get_peft_model(tiny("qwen3", head_dim=16), peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(model)
        edit_json(model / "adapter_config.json", base_model_name_or_path=str(qwen))
    else:
        named = {"general.name": "Qwen3 4B"}
        based = {"general.base_model.0.repo_url": "https://huggingface.co/Qwen/Qwen3-4B"}
        model = write(tiny("qwen3"), tmp_path / "tuned.gguf", metadata=named if where == "gguf name" else based)
    loaded = dspark._loading.models.load(model, dspark._loading.models.LoadOptions())
    assert [each.name for each in choice.choices(loaded)] == [PUBLISHED, SMALLER, "copy"]


@pytest.mark.parametrize("card", [b"---\n: [\n---\n", b"\xff\xfe-\0", b"---\nbase_model: {a: 1}\n---\n", b""])
def test_a_card_that_cannot_be_read_stops_nothing(qwen, card):
    (qwen / "README.md").write_bytes(card)
    assert dspark.LLM(qwen, drafter=None).generate([1], greedy(2))[0].finish_reason == "length"


def test_doctor_lists_the_choices_and_tries_the_first_that_can_be_had(cli, qwen, local_hub, tmp_path):
    tokenizer_of([chr(32 + index) for index in range(160)]).save(str(qwen / "tokenizer.json"))
    local_hub.publish(SMALLER, qwen)
    (prompts := tmp_path / "prompts.txt").write_text("Hello\nThere\n")
    status, stdout, _ = cli("doctor", "--model", qwen, "--prompts", prompts, "--max-tokens", 17, "--json")
    findings = {row["topic"]: row["text"] for row in map(json.loads, stdout.splitlines())}
    assert [findings[f"choice {rank}"].split(",")[0] for rank in (1, 2, 3)] == [PUBLISHED, SMALLER, "copy"]
    assert status == 0 and findings["drafter"].startswith(SMALLER) and float(findings["accepted length"][:4]) > 4
