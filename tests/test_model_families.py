"""Families of transformers models that are unlike Llama, against `generate`."""

import pytest
import torch
import transformers
from generating import DRAFTING, PLAIN, answers, custom_generated, generated
from toys import FIXTURES, TINY_SHAPE

import dspark
from dspark._generation.llm import pipeline_of

pytestmark = pytest.mark.filterwarnings("error:transformers decodes")

PROMPTS = [[5, 9, 5, 9, 5], list(range(20, 32))]
COUNT = 8
NEURAL = {"drafter": FIXTURES / "qwen3-markov", "schedule": "fixed:3"}

# The configs below are published ones, shrunk to the shape that the `qwen3-markov` fixture drafts for.
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA = TINY_SHAPE | {
    "head_dim": 8,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": False,
}
PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 160}
GEMMA_3N = (
    GEMMA
    | PER_LAYER_INPUTS
    | {
        "num_kv_shared_layers": 3,
        "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0, 0.0, 0.0],
        "altup_num_inputs": 4,
        "laurel_rank": 4,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
)
GEMMA_4 = GEMMA | {
    "global_head_dim": 16,
    "pad_token_id": 0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
GEMMA_4_E2B = (
    GEMMA_4 | PER_LAYER_INPUTS | {"num_key_value_heads": 1, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
)
GEMMA_4_12B = GEMMA_4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
REAL = {
    "Gemma 3n": ("gemma3n_text", GEMMA_3N),
    "Gemma 4 E2B": ("gemma4", {"text_config": GEMMA_4_E2B}),
    "Gemma 4 12B": ("gemma4_text", GEMMA_4_12B),
    "Gemma 3": (
        "gemma3",
        {
            "text_config": GEMMA,
            "vision_config": VISION | {"image_size": 28, "patch_size": 14},
            "mm_tokens_per_image": 4,
        },
    ),
    "Mistral 3": (
        "mistral3",
        {
            "text_config": TINY_SHAPE
            | {"model_type": "mistral", "head_dim": 8, "rope_theta": 1e9, "sliding_window": None},
            "vision_config": VISION | {"model_type": "pixtral", "image_size": 28, "patch_size": 14},
            "spatial_merge_size": 2,
            "image_token_index": 159,
            "tie_word_embeddings": False,
        },
    ),
    "LLaVA 1.5": (
        "llava",
        {
            "text_config": TINY_SHAPE | {"model_type": "llama", "max_position_embeddings": 4096},
            "vision_config": VISION | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14},
        },
    ),
    "Qwen2.5-VL": (
        "qwen2_5_vl",
        TINY_SHAPE
        | {
            "rope_theta": 1e6,
            "rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]},
            "vision_config": QWEN_VISION,
        },
    ),
    "Qwen3-VL": (
        "qwen3_vl",
        {
            "text_config": TINY_SHAPE
            | {
                "head_dim": 16,
                "rope_theta": 5e6,
                "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]},
            },
            "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
        },
    ),
}


def build(name):
    kind, values = REAL[name]
    config = transformers.AutoConfig.for_model(kind, **values)
    loader = transformers.AutoModelForCausalLM if kind.endswith("_text") else transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    return loader.from_config(config).eval()


def texts(model, prompts=PROMPTS):
    return [generated(model, prompt, COUNT) for prompt in prompts]


@pytest.mark.parametrize("name", REAL)
def test_the_text_side_of_a_published_model_runs(name, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path)
    expected = texts(model)
    llm = dspark.LLM(tmp_path, runtime="torch", threads=1, **NEURAL)
    assert answers(llm, PROMPTS, COUNT) == expected and pipeline_of(llm).model.target.is_packed
    pipeline_of(llm).model.target._packed = None
    assert answers(llm, PROMPTS, COUNT) == expected
    assert custom_generated(model, PROMPTS[0], COUNT) == expected[0]


@pytest.mark.parametrize(("name", "marks"), [("Gemma 3", "token_type_ids"), ("Qwen2.5-VL", "mm_token_type_ids")])
def test_custom_generate_takes_what_a_processor_makes_of_text(name, marks):
    model, ids = build(name), torch.tensor([[0] * 7 + PROMPTS[0], PROMPTS[1]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long(), marks: ids * 0, "max_new_tokens": COUNT}
    assert torch.equal(model.generate(**inputs, custom_generate=dspark.generate, **DRAFTING), model.generate(**inputs))


def test_a_folder_may_lack_its_vision_tower_but_nothing_of_its_text_side(tmp_path):
    model = build("LLaVA 1.5")
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "vision_tower" not in k})
    assert answers(dspark.LLM(tmp_path, **PLAIN), PROMPTS, COUNT) == texts(model)
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "layers.3." not in k})
    with pytest.raises(dspark.Error, match="lacks the tensor"):
        dspark.LLM(tmp_path, **PLAIN)


def test_custom_generate_refuses_an_image():
    model = build("LLaVA 1.5")
    with pytest.raises(dspark.Error, match="mm_encoder_outputs"):
        custom_generated(model, [5, 159], 2, pixel_values=torch.zeros(1, 3, 28, 28))


def test_the_memory_for_a_token_counts_each_layers_own_heads():
    sliding, full = 2 * 8, 1 * 16
    assert pipeline_of(dspark.LLM(build("Gemma 4 12B"), **PLAIN)).model.target.token_bytes == 2 * 4 * (
        4 * sliding + 2 * full
    )
    sliding, full = 1 * 8, 1 * 16
    assert pipeline_of(dspark.LLM(build("Gemma 4 E2B"), **PLAIN)).model.target.token_bytes == 2 * 4 * (
        4 * sliding + 2 * full
    )


LLAMA_4 = {"head_dim": 12, "intermediate_size_mlp": 72, "num_local_experts": 2, "no_rope_layer_interval": 2}
UNCHUNKED = {"layer_types": ["full_attention"] * 2, "attention_chunk_size": None}
DEPENDS_ON_ORDER = {
    "Llama 4 scales queries by position": ("llama4_text", LLAMA_4 | UNCHUNKED | {"floor_scale": 12, "attn_scale": 2.0}),
    "Llama 4 attends within chunks": (
        "llama4_text",
        LLAMA_4 | {"attention_chunk_size": 8, "attn_temperature_tuning": False},
    ),
    "is_causal is false": ("llama", {"is_causal": False}),
    "Gemma 3 is bidirectional": (
        "gemma3_text",
        {"head_dim": 12, "use_bidirectional_attention": True, "sliding_window": 8},
    ),
    "only the cache has a window": ("llama", {"sliding_window": 8}),
    "the attention function is not told the window": ("phimoe", {"sliding_window": 8, "num_local_experts": 2}),
    "BART counts positions from the cache": (
        "bart",
        {
            "decoder_layers": 2,
            "decoder_attention_heads": 4,
            "decoder_ffn_dim": 72,
            "init_std": 0.3,
            "forced_eos_token_id": None,
        },
    ),
}


@pytest.mark.parametrize("case", DEPENDS_ON_ORDER)
def test_a_model_that_depends_on_more_than_position_ids_gives_the_text_of_generate(tiny, tmp_path, case):
    kind, changes = DEPENDS_ON_ORDER[case]
    model, prompts = tiny(kind, num_hidden_layers=2, **changes), [*PROMPTS, [5, 9, 7] * 90]
    model.save_pretrained(tmp_path)
    expected = texts(model, prompts)
    for source, options in ((model, DRAFTING), (tmp_path, PLAIN)):
        assert answers(dspark.LLM(source, threads=1, **options), prompts, COUNT) == expected


def test_llama_4_is_not_packed_even_where_its_scaling_starts_far_into_a_text(tiny):
    options = LLAMA_4 | UNCHUNKED | {"num_hidden_layers": 2, "floor_scale": 8192}
    assert not pipeline_of(dspark.LLM(tiny("llama4_text", **options), **PLAIN)).model.target.is_packed
    assert pipeline_of(
        dspark.LLM(tiny("llama4_text", attn_temperature_tuning=False, **options), **PLAIN)
    ).model.target.is_packed


def test_a_padded_batch_of_a_model_that_counts_padding_gives_the_text_of_generate(tiny):
    kind, changes = DEPENDS_ON_ORDER["Llama 4 scales queries by position"]
    model, ids = tiny(kind, num_hidden_layers=2, **changes), torch.tensor([[0] * 7 + PROMPTS[0], PROMPTS[1]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long(), "max_new_tokens": COUNT}
    with pytest.warns(UserWarning, match="count padding"):
        assert torch.equal(
            model.generate(**inputs, custom_generate=dspark.generate, **DRAFTING), model.generate(**inputs)
        )


def test_a_model_that_numbers_its_own_positions_is_left_to_do_so():
    text = {"vocab_size": 160, "embed_dim": 48, "ffn_dim": 72, "layers": 2, "attention_heads": 4, "init_std": 0.3}
    vision = VISION | {"patch_embed_hidden_size": 16, "head_dim": 8, "max_num_patches": 4}
    config = transformers.Kosmos2_5Config(
        text_config=text | {"eos_token_id": None}, vision_config=vision, latent_query_num=2
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    assert answers(dspark.LLM(model, **DRAFTING), PROMPTS, COUNT) == texts(model)


def test_a_model_that_reads_the_whole_text_at_every_step_is_refused(tiny):
    with pytest.raises(dspark.Error, match="cpmant"):
        dspark.LLM(tiny("cpmant", num_hidden_layers=2, dim_head=12, dim_ff=72), **PLAIN)
