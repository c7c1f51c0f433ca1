"""Training and exporting for a revision, an adapter, a model with its own code, and one with sampling defaults."""

import shutil
import warnings

import peft
import pytest
import stateful_models
import torch
import transformers
from gguf_models import Type, write
from safetensors.torch import load_file, save_file
from toys import edit_json, greedy

import dspark
from dspark._loading import hub
from dspark._support.files import read_json
from dspark._training import answers

QUICK = {"max_tokens": 6, "minutes": 1e9, "keep_run": True, "copying": False}
EMBEDDING = "model.embed_tokens.weight"


def stored_answers(out):
    (chunk,) = out.glob("run/answers-0/*")
    return {answer.number: answer.read() for answer in answers.AnswerStore(chunk).answers}


def assert_greedy_answers_of(reference, out):
    records = stored_answers(out).values()
    assert len(records) == 10
    for record in records:
        prompt = record.tokens[None, : record.start].long()
        expected = reference.generate(input_ids=prompt, do_sample=False, max_new_tokens=QUICK["max_tokens"])
        assert record.tokens.tolist() == expected[0].tolist()


def test_a_revision_is_trained_for_and_then_exported_from(cli, model, prompts, tmp_path, monkeypatch, train_until):
    old, out = shutil.copytree(model, tmp_path / "old"), tmp_path / "out"
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {EMBEDDING: -tensors[EMBEDDING]}, old / "model.safetensors")
    folders = {None: model, "v1": old, "v1-copy": old}
    monkeypatch.setattr(hub, "_download", lambda _files, revision: folders[revision])

    options = {"out": out, "prompts": prompts, "temperatures": [0], **QUICK}
    train_until(1, "owner/model", revision="v1", **options)
    with pytest.raises(ValueError, match="different revision"):
        dspark.train("owner/model", revision="v1-copy", **options)
    dspark.train("owner/model", revision="v1", **options)
    assert_greedy_answers_of(transformers.AutoModelForCausalLM.from_pretrained(old), out)
    assert "--model owner/model --revision v1 --drafter" in (out / "README.md").read_text()

    status, stdout, _ = cli("export", out, "--format", "speculators", "--out", tmp_path / "stock")
    assert status == 0 and "vllm serve owner/model --revision v1 " in stdout
    assert load_file(tmp_path / "stock/model.safetensors")["embed_tokens.weight"].equal(-tensors[EMBEDDING])


def test_an_adapter_is_trained_for_and_exported_for(cli, model, prompts, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=64, init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    dspark.train(tmp_path / "adapter", out=tmp_path / "out", prompts=prompts, temperatures=[0], **QUICK)
    assert_greedy_answers_of(adapted, tmp_path / "out")
    with adapted.disable_adapter(), pytest.raises(AssertionError):
        assert_greedy_answers_of(adapted, tmp_path / "out")

    command = ["export", tmp_path / "out", "--format", "speculators", "--out", tmp_path / "stock", "--limit", 1]
    status, stdout, stderr = cli(*command)
    assert status == 0 and "vllm serve MERGED_MODEL " in stdout and "dropped nothing. Accepted length" in stderr
    exported = load_file(tmp_path / "stock/model.safetensors")["embed_tokens.weight"]
    assert exported.equal(adapted.get_input_embeddings().weight)


OWN_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(model, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    own = shutil.copytree(model, tmp_path / "own")
    (own / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(own / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    with pytest.raises(dspark.Error, match="trust_remote_code"):
        dspark.train(own, out=tmp_path / "out", prompts=prompts, **QUICK)
    dspark.train(own, out=tmp_path / "out", prompts=prompts, trust_remote_code=True, **QUICK)
    assert " --trust-remote-code " in (tmp_path / "out/README.md").read_text()


def test_the_models_sampling_defaults_do_not_reach_the_answers(model, prompts, tmp_path):
    narrow = shutil.copytree(model, tmp_path / "narrow")
    (narrow / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "repetition_penalty": 2.0}')
    texts = []
    for folder, out in ((model, tmp_path / "a"), (narrow, tmp_path / "b")):
        dspark.train(folder, out=out, prompts=prompts, temperatures=[5], **QUICK)
        texts.append({number: record.tokens.tolist() for number, record in stored_answers(out).items()})
    assert texts[0] == texts[1] and dspark.LLM(narrow, drafter=None).default_params.top_k == 1


@pytest.mark.parametrize("source", ["gguf", "quantization"])
def test_a_drafter_for_a_quantised_target_serves_it_and_its_original(
    tiny, model, prompts, tmp_path, train_until, source
):
    made, out = tiny("llama", vocab_size=256, hidden_size=64, intermediate_size=64), tmp_path / "out"
    original = shutil.copytree(model, tmp_path / "original")
    made.save_pretrained(original)
    if source == "gguf":
        target, options = write(made, tmp_path / "a.gguf", Type.Q4_0), {"tokenizer": model}
    else:
        target, options = original, {"quantization": "q4_0"}
        train_until(1, target, out=out, prompts=prompts, temperatures=[0], **options, **QUICK)
        with pytest.raises(ValueError, match="different model"):
            dspark.train(target, out=out, prompts=prompts, temperatures=[0], quantization="q8_0", **QUICK)
    dspark.train(target, out=out, prompts=prompts, temperatures=[0], **options, **QUICK)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        llm = dspark.LLM(target, drafter=out, **options)
        dspark.LLM(original, drafter=out)
    for record in stored_answers(out).values():
        (answer,) = llm.generate(record.tokens[: record.start].tolist(), greedy(QUICK["max_tokens"]))
        assert answer.token_ids == record.tokens[record.start :].tolist()
    if source == "gguf":
        report = dspark.export(out, format="speculators", out=tmp_path / "exported")
        verifier = read_json(tmp_path / "exported/config.json")["speculators_config"]["verifier"]
        assert verifier["architectures"] == ["LlamaForCausalLM"] and f"-m {target} " in report["commands"]["llama.cpp"]
        target.unlink()
        with pytest.raises(ValueError, match=r"there is no file .* The drafter names that model"):
            dspark.export(out, format="speculators", out=tmp_path / "again")


def saved_beside_tokenizer(kind, model, folder):
    made = stateful_models.build(kind, vocab_size=256)
    made.save_pretrained(folder)
    shutil.copy(model / "tokenizer.json", folder)
    return made


def test_a_drafter_for_a_model_with_state_is_trained_evaluated_and_calibrated(model, prompts, tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    made = saved_beside_tokenizer("nemotron_h", model, folder)
    dspark.train(folder, out=out, prompts=prompts, temperatures=[0], **QUICK)
    assert_greedy_answers_of(made, out)
    llm, params = dspark.LLM(folder, drafter=out, threads=1), dspark.SamplingParams(max_tokens=12, seed=0)
    assert llm.runtime == "torch" and len(dspark.evaluate(llm, prompts[:2], params).accepted) > 0
    assert 0 <= dspark.calibrate(llm, prompts[:4], params)["ece_after"] <= 1


def test_no_drafter_is_trained_for_a_model_that_could_not_use_it(model, prompts, tmp_path):
    saved_beside_tokenizer("rwkv", model, tmp_path / "model")
    with pytest.raises(dspark.Error, match="cannot use a drafter"):
        dspark.train(tmp_path / "model", out=tmp_path / "out", prompts=prompts, **QUICK)
