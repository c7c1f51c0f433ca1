"""Every PEFT method gives the text of PEFT's own `generate`, or is refused by name."""

import contextlib

import peft
import pytest
import torch
import transformers
from generating import DRAFTING, PLAIN, answers, custom_generated, generated
from toys import FIXTURES, edit_json, greedy, tokenizer_of

import dspark
from dspark._support import extras

pytestmark = pytest.mark.filterwarnings("error:transformers decodes", "ignore::UserWarning:peft")

PROMPTS = [[5, 9, 5, 9, 5, 9, 17, 5], [7, 8]]
COUNT = 6
VIRTUAL = {"num_virtual_tokens": 4}
LINEAR = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
OPTIONS = {
    "ADALORA": LINEAR | {"total_step": 1},
    "ADAMSS": LINEAR | {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 4, "adapter_layers": 2},
    "C3A": LINEAR | {"block_size": 4},
    "CARTRIDGE": VIRTUAL,
    "CPT": {"cpt_token_ids": [1, 2, 3], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]},
    "FOURIERFT": LINEAR | {"n_frequency": 50},
    "GRALORA": LINEAR | {"r": 4},
    "IA3": LINEAR | {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {},
    "MISS": LINEAR | {"r": 4},
    "MULTITASK_PROMPT_TUNING": VIRTUAL,
    "OFT": LINEAR | {"oft_block_size": 4},
    "P_TUNING": VIRTUAL | {"encoder_hidden_size": 16},
    "PREFIX_TUNING": VIRTUAL,
    "PROMPT_TUNING": VIRTUAL,
    "PSOFT": LINEAR | {"r": 4},
    "RANDLORA": LINEAR | {"r": 4},
    "ROAD": LINEAR | {"group_size": 4},
    "SHADOW": {},
    "SHIRA": LINEAR | {"r": 4},
    "TRAINABLE_TOKENS": {"token_indices": [5, 7, 9]},
    "VBLORA": LINEAR | {"vector_length": 4, "num_vectors": 8},
    "WAVEFT": LINEAR | {"n_frequency": 50},
}
"""What each method needs on a tiny model, where that is not just `LINEAR`."""
REFUSED = {"LILY", "MULTITASK_PROMPT_TUNING", "POLY", "SHADOW", "XLORA"}
METHODS = sorted(method.value for method in peft.PeftType)


@pytest.fixture
def base(tiny):
    return tiny("llama", num_hidden_layers=2, use_cache=True)


def config_of(method, **options):
    options = OPTIONS.get(method, LINEAR) | options
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)](task_type="CAUSAL_LM", **options)


def as_if_trained(model):
    """Most adapters start as the identity, where dropping them would go unseen."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.3 * torch.randn_like(parameter)
    return model.eval()


def adapted(base, method, **options):
    return as_if_trained(peft.get_peft_model(base, config_of(method, **options)))


def texts(model):
    return [generated(model, prompt, COUNT) for prompt in PROMPTS]


def assert_runs_as_in_peft(model, unadapted):
    expected = texts(model)
    assert expected != unadapted
    for options in (PLAIN, DRAFTING):
        assert answers(dspark.LLM(model, threads=1, **options), PROMPTS, COUNT) == expected
    assert custom_generated(model, PROMPTS[0], COUNT) == expected[0]


def assert_is_refused(model, name, **options):
    with pytest.raises(dspark.Error, match=name):
        dspark.LLM(model, **PLAIN)
    with pytest.raises(dspark.Error, match=name):
        custom_generated(model, PROMPTS[0], COUNT, **options)


@pytest.mark.parametrize("method", [method for method in METHODS if method not in REFUSED])
def test_a_method_gives_pefts_text(base, method):
    unadapted = texts(base)
    assert_runs_as_in_peft(adapted(base, method), unadapted)


@pytest.mark.parametrize("method", sorted(REFUSED - {"XLORA"}))
def test_a_method_that_cannot_be_verified_in_blocks_is_refused_by_name(base, method):
    assert_is_refused(adapted(base, method), method)


def test_xlora_is_refused_by_name(tiny, tmp_path):
    adapted(tiny("llama"), "LORA").save_pretrained(tmp_path)
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=48, adapters={"0": str(tmp_path)})
    assert_is_refused(peft.get_peft_model(tiny("llama", use_cache=False), config).eval(), "XLORA")


def test_alora_is_refused_by_name(base):
    assert_is_refused(adapted(base, "LORA", alora_invocation_tokens=[17]), "aLoRA")


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [5, 9]},
        {"layer_replication": [(0, 2), (1, 2)]},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_variant_of_lora_gives_pefts_text(base, options):
    unadapted = texts(base)
    assert_runs_as_in_peft(adapted(base, "LORA", **options), unadapted)


def test_a_mixed_model_gives_pefts_text(base):
    unadapted = texts(base)
    model = peft.get_peft_model(base, config_of("LORA"), mixed=True)
    model.add_adapter("other", config_of("LOHA"))
    model.set_adapter(["default", "other"])
    assert_runs_as_in_peft(as_if_trained(model), unadapted)


def test_an_adapter_that_transformers_loaded_applies(base, tiny, tmp_path):
    unadapted = texts(base)
    adapted(tiny("llama", num_hidden_layers=2), "LORA").save_pretrained(tmp_path)
    base.load_adapter(str(tmp_path))
    assert_runs_as_in_peft(base, unadapted)


@pytest.mark.parametrize("method", ["PROMPT_TUNING", "PREFIX_TUNING"])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {"head_dim": 16}),
        (
            "gemma3_text",
            {"head_dim": 12, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 3},
        ),
        ("gpt2", {"num_key_value_heads": 4}),
        ("llama", {"max_position_embeddings": 14, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}}),
    ],
)
def test_virtual_tokens_work_with_a_neural_drafter_in_other_families(tiny, method, kind, changes):
    model = adapted(tiny(kind, **changes), method)
    llm = dspark.LLM(model, drafter=FIXTURES / "qwen3-markov", schedule="fixed:3", threads=1)
    assert answers(llm, PROMPTS, COUNT) == texts(model)


def test_virtual_tokens_count_against_the_context(tiny):
    llm = dspark.LLM(adapted(tiny("gpt2", max_position_embeddings=16), "PROMPT_TUNING"), **PLAIN)
    assert len(answers(llm, PROMPTS[0], 20)[0]) == 16 - 4 - len(PROMPTS[0])


@pytest.mark.parametrize("method", ["LORA", "ADAPTION_PROMPT", "PROMPT_TUNING", "PREFIX_TUNING"])
def test_a_kept_engine_follows_the_models_adapters(base, method):
    custom_generated(base, PROMPTS[0], COUNT)
    model = adapted(base, method)
    llm, seen = dspark.LLM(model, threads=1, **DRAFTING), []

    def check():
        seen.append(texts(model))
        assert answers(llm, PROMPTS, COUNT) == seen[-1]
        assert custom_generated(model, PROMPTS[0], COUNT) == seen[-1][0]

    check()
    with model.disable_adapter():
        check()
    model.add_adapter("other", config_of(method, **({"num_virtual_tokens": 2} if "TUNING" in method else {})))
    model.set_adapter("other")
    as_if_trained(model)
    check()
    assert seen[0] != seen[1] != seen[2] != seen[0]


def test_an_unsupported_adapter_that_is_added_later_is_refused(base):
    llm = dspark.LLM(base, **PLAIN)
    adapted(base, "LILY")
    with pytest.raises(dspark.Error, match="LILY"):
        answers(llm, PROMPTS, COUNT)


@pytest.mark.parametrize("names", [["__base__"], ["default"], ["default", "__base__"]], ids="+".join)
def test_adapter_names_choose_each_rows_adapter(base, names):
    model = adapted(base, "LORA")
    options = {"input_ids": torch.tensor([PROMPTS[0]] * len(names)), "adapter_names": names, "max_new_tokens": COUNT}
    with pytest.warns(UserWarning, match="adapter_names") if len(names) > 1 else contextlib.nullcontext():
        ours = model.generate(**options, custom_generate=dspark.generate, **DRAFTING)
    assert torch.equal(ours, model.generate(**options))


def test_a_padded_batch_with_virtual_tokens_gives_pefts_text(base):
    model, ids = adapted(base, "PROMPT_TUNING"), torch.tensor([PROMPTS[0], [0] * 6 + PROMPTS[1]])
    options = {"input_ids": ids, "attention_mask": (ids > 0).long(), "max_new_tokens": COUNT}
    with pytest.warns(UserWarning, match="padding"):
        ours = model.generate(**options, custom_generate=dspark.generate, **DRAFTING)
    assert torch.equal(ours, model.generate(**options))


def test_a_model_left_in_training_mode_runs_without_dropout_and_stays_in_that_mode(tiny):
    model = adapted(tiny("llama", num_hidden_layers=2, attention_dropout=0.5), "LORA", lora_dropout=0.5)
    expected, loaded_before = texts(model), dspark.LLM(model, **DRAFTING)
    model.gradient_checkpointing_enable()
    model.train()
    for llm in (loaded_before, dspark.LLM(model, **DRAFTING)):
        assert answers(llm, PROMPTS, COUNT) == expected
    assert custom_generated(model, PROMPTS[0], COUNT) == expected[0]
    assert all(module.training for module in model.modules())


@pytest.fixture
def base_folder(base, tmp_path):
    base.save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("method", ["LORA", "IA3", "P_TUNING", "PREFIX_TUNING"])
@pytest.mark.parametrize("where", ["base", "adapter"])
def test_an_adapters_folder_loads_and_its_files_are_not_followed(base, base_folder, method, where):
    model, folder = adapted(base, method), base_folder.with_name(where)
    model.save_pretrained(folder)
    llm = dspark.LLM(folder, **DRAFTING)
    for path in base_folder.parent.rglob("*.safetensors"):
        path.write_bytes(bytes(path.stat().st_size))
    assert answers(llm, PROMPTS, COUNT) == texts(model)


def test_an_adapter_whose_tensors_do_not_fit_is_refused(base, base_folder):
    adapted(base, "LORA").save_pretrained(base_folder)
    edit_json(base_folder / "adapter_config.json", target_modules=["k_proj"])
    with pytest.raises(dspark.Error, match="missing adapter keys"):
        dspark.LLM(base_folder, **PLAIN)


def test_an_adapter_without_peft_says_what_to_install(base, base_folder, monkeypatch):
    adapted(base, "LORA").save_pretrained(base_folder)
    monkeypatch.setattr(extras, "has", lambda *packages: "peft" not in packages)
    with pytest.raises(dspark.Error, match="peft is in the torch extra"):
        dspark.LLM(base_folder, **PLAIN)


def test_an_adapter_that_was_trained_with_added_tokens(tiny, tmp_path):
    tiny("llama", vocab_size=8).save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(10)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer_of(list("abcdefghij")))
    tokenizer.save_pretrained(tmp_path / "adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    expected = generated(theirs, [9, 1, 8], 8)
    assert dspark.LLM(tmp_path / "adapter").generate("jbi", greedy(8))[0].token_ids == expected
