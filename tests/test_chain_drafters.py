"""Eagle3 and Qwen3.5's MTP head in the engine. `draft/chain/tests.rs` compares their logits with the references'."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from toys import CHAINS, RecordedTarget, edit_json, greedy, tokenizer_of

import dspark
from dspark import SamplingParams
from dspark._generation.llm import pipeline_of
from dspark._measuring.bench import frontier
from dspark._measuring.doctor import pairing
from dspark.errors import InvalidArgument, Unsupported

MTP = sorted(folder.name for folder in CHAINS.glob("*-mtp"))
EAGLES = sorted(folder.name for folder in CHAINS.iterdir() if folder.name not in MTP)
SHARED = np.random.default_rng(1).integers(64, size=70).tolist()
PROMPTS = [[*SHARED, 1], [*SHARED[:64], 2, 3], [*SHARED[:32], 4], [5], SHARED]
PARAMS = {"greedy": greedy(30), "seeded": SamplingParams(max_tokens=30, seed=3, temperature=2)}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.2, eos_token_id=None)
    transformers.LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("target"))
    return folder


def load(name, target, **options):
    model, drafter = (CHAINS / name, "mtp") if "mtp" in name else (target, CHAINS / name)
    return dspark.LLM(model, **{"drafter": drafter, "schedule": "block"} | options)


def drafts(llm, prompts, params):
    return [[each.drafts for each in answer.trace.rounds] for answer in llm.generate(prompts, params, trace=True)]


def copy_of(name, tmp_path):
    return shutil.copytree(CHAINS / name, tmp_path / name)


@pytest.mark.parametrize("name", EAGLES)
def test_the_engine_draws_the_references_first_drafts(name):
    """On a CPU the drafter is rounded to 8 bits, which may flip a near-tie."""
    target, agreed = RecordedTarget(name), []
    llm = dspark.LLM(target, drafter=CHAINS / name, schedule="block")
    for length, expected in zip(target.expected["lengths"], target.expected["drafts"], strict=True):
        (rounds,) = drafts(llm, target.expected["tokens"][:length].tolist(), greedy(10))
        agreed.append(list(rounds[0][:2]) == expected[:2].tolist())
    assert sum(agreed) >= 2


@pytest.mark.parametrize("params", PARAMS)
@pytest.mark.parametrize("name", [*EAGLES, *MTP, "qwen3.5-mtp/model.gguf"])
def test_neither_the_text_nor_the_drafts_depend_on_the_batch_or_the_prefix_cache(name, params, target):
    params, llm = PARAMS[params], load(name, target, max_batch=2)
    answers = llm.generate(PROMPTS * 2, params, trace=True)
    plain = load(name, target, drafter=None).generate(PROMPTS * 2, params)
    assert [each.token_ids for each in answers] == [each.token_ids for each in plain]
    alone = drafts(load(name, target, max_batch=1, prefix_cache=False), PROMPTS, params)
    assert [[each.drafts for each in answer.trace.rounds] for answer in answers] == alone * 2
    usage = llm.engine.usage()
    assert usage["reused_tokens"] >= 128 and usage["drafter_failures"] == 0 and answers[0].stats.verified > 0


@pytest.mark.parametrize("name", ["speculators-qwen3", "qwen3.5-mtp"])
def test_requests_that_stop_at_different_depths_keep_their_own_chains(name, target):
    whole = load(name, target, schedule=lambda survival, _: [0] * len(survival))
    stopped, params = load(name, target, schedule="threshold:0.2"), PARAMS["greedy"]
    lengths = set()
    for full, cut in zip(*(llm.generate(PROMPTS, params, trace=True) for llm in (whole, stopped)), strict=True):
        by_position = {each.position: each.drafts for each in full.trace.rounds}
        for each in cut.trace.rounds:
            own = np.count_nonzero(np.array(each.confidence[:7]) > 0)
            assert each.drafts[:own] == by_position[each.position][:own]
            lengths.add(own)
    assert len(lengths) > 2


def test_eagle_drafts_for_the_torch_runtime_and_under_auto(target):
    expected = load("original", target, drafter=None).generate(PROMPTS, greedy())
    for options in ({"runtime": "torch"}, {"schedule": "auto"}):
        answers = load("original", target, **options).generate(PROMPTS, greedy())
        assert [each.token_ids for each in answers] == [each.token_ids for each in expected]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_pickled_state_dict_reads_as_its_safetensors_do(dtype, target, tmp_path):
    folder = copy_of("original", tmp_path)
    tensors = {
        k: v.to(dtype) if v.is_floating_point() else v for k, v in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    expected = drafts(load("original", target, drafter=folder), PROMPTS, greedy())
    (folder / "model.safetensors").unlink()
    tensors["norm.weight"] = torch.cat([tensors["norm.weight"]] * 2)[32:]
    state = torch.nn.Module().state_dict()
    state.update(tensors)
    torch.save(state, folder / "pytorch_model.bin")
    assert drafts(load("original", target, drafter=folder), PROMPTS, greedy()) == expected

    (folder / "pytorch_model.bin").write_bytes((folder / "pytorch_model.bin").read_bytes()[:5000])
    with pytest.raises(InvalidArgument, match=r"cannot read .*pytorch_model.bin.*download or copy it again"):
        load("original", target, drafter=folder)


def test_a_pickle_that_doubles_itself_is_refused(target, tmp_path):
    nested = ()
    for _ in range(60):
        nested = (nested, nested)
    folder = copy_of("original", tmp_path)
    (folder / "model.safetensors").unlink()
    torch.save({"nested": nested}, folder / "pytorch_model.bin")
    with pytest.raises(InvalidArgument, match="far more than a drafter's tensors"):
        load("original", target, drafter=folder)


def test_a_pickle_is_not_run(target, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    folder = copy_of("original", tmp_path)
    torch.save({**load_file(folder / "model.safetensors"), "extra": Touch()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    load("original", target, drafter=folder)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("original", {"logit_scale": 0.5}, Unsupported, "logit_scale"),
        ("original", {"eagle_config": {"use_aux_hidden_state": False}}, Unsupported, "use_aux_hidden_state"),
        ("original", {"target_hidden_size": 64}, InvalidArgument, "target_hidden_size is 64"),
        ("original", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, InvalidArgument, "fc.weight"),
        ("speculators-llama", {"speculators_model_type": "peagle"}, Unsupported, "peagle"),
        ("speculators-llama", {"residual_scale": 2}, Unsupported, "residual_scale"),
        ("speculators-qwen3", {"fc_norm": False}, InvalidArgument, "fc_norm.0.weight"),
        ("deepspec-qwen3", {"num_target_layers": 36}, InvalidArgument, "num_target_layers is 36"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused_by_name(name, changes, error, message, target, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(error, match=message):
        load(name, target, drafter=folder)


def test_what_needs_a_block_drafter_says_so(target, tmp_path):
    eagle = CHAINS / "speculators-llama"
    with pytest.raises(Unsupported, match="is an Eagle3 drafter"):
        dspark.Drafter.load(eagle, target=target)
    with pytest.raises(Unsupported, match="is an Eagle3 drafter"):
        dspark.export(eagle, out=tmp_path / "out", format="speculators")
    with pytest.raises(InvalidArgument, match="runs only in the engine"):
        dspark.Drafter.load("mtp", target=target)
    for name in EAGLES:
        with pytest.raises(InvalidArgument, match="is a drafter; pass it as the drafter"):
            dspark.LLM(CHAINS / name)


def test_an_eagle_folder_keeps_its_calibration(target, tmp_path):
    folder = copy_of("original", tmp_path)
    before = load("original", target, drafter=folder).generate([1], greedy(), trace=True)[0].trace.rounds[0]
    dspark.Calibration([4.0] * 7).save(folder / "calibration.json")
    after = load("original", target, drafter=folder).generate([1], greedy(), trace=True)[0].trace.rounds[0]
    assert before.confidence == after.confidence and abs(after.survival[0] - 0.5) < abs(before.survival[0] - 0.5)


def test_doctor_finds_a_drafter_that_is_hardly_ever_right(target):
    plain = pipeline_of(dspark.LLM(target, drafter=None, tokenizer=tokenizer_of([f"<{id_}>" for id_ in range(64)])))
    findings = pairing.examine(plain, pairing.Candidate.find(str(CHAINS / "original")), PROMPTS, 30, raw=True)
    assert [each.topic for each in findings if each.status == "problem"] == ["accepted length"]


def test_auto_takes_the_models_own_head(capsys):
    assert dspark.LLM(CHAINS / "qwen3.5-mtp").drafter == "mtp"
    assert "the model's own head" in capsys.readouterr().err


def test_a_fine_tune_that_lost_its_head_runs_without_it(tmp_path):
    folder = copy_of("qwen3.5-mtp", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if not k.startswith("mtp.")}, folder / "model.safetensors")
    with pytest.raises(InvalidArgument, match="has no MTP head"):
        dspark.LLM(folder, drafter="mtp")
    with pytest.warns(UserWarning, match="only copied"):
        assert dspark.LLM(folder).drafter == "copy"


def test_a_damaged_head_is_named_and_does_not_stop_the_model(tmp_path, capsys):
    folder = copy_of("qwen3.5-mtp", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if k != "mtp.norm.weight"}, folder / "model.safetensors")
    with pytest.raises(InvalidArgument, match=r"lacks the tensor mtp\.norm\.weight"):
        dspark.LLM(folder, drafter="mtp")
    with pytest.warns(UserWarning, match="only copied"):
        assert dspark.LLM(folder).drafter == "copy"
    assert "cannot draft with mtp" in capsys.readouterr().err


def test_bench_compares_with_the_models_own_head_whatever_drafts(target):
    params = SamplingParams(max_tokens=40, temperature=5)
    rows = dspark.bench(load("qwen3.5-mtp", target, drafter="copy"), [[1, 2]], params, users=[1], requests=2)
    assert [row["schedule"] for row in rows][-2:] == ["auto", "mtp-1"]
    assert frontier.headline(rows, None)["baseline"] == "mtp-1"
    (own,) = (row for row in rows if row["schedule"] == "mtp-1")
    assert 0.9 < own["verified_length"] <= 1
    with pytest.raises(InvalidArgument, match="has no MTP head"):
        dspark.bench(load("original", target), [[1, 2]], params, schedules=["mtp-1"], users=[1])
