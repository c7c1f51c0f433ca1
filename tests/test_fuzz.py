"""The readers that we wrote, on damaged input: each gives a `dspark.Error`, or a result that can then be used.

These runs are seeded. `DSPARK_FUZZ=20000 pytest tests/test_fuzz.py` tries that many fresh cases for each reader.
"""

import contextlib
import csv
import io
import json
import math
import os
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import tokenizer_layouts as layouts
import torch
from families import FAMILIES, build
from gguf_models import Type, byte_level_metadata, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from test_prompts import FILES
from toys import CHAINS, FIXTURES, TableTarget, edit_json, greedy

import dspark
from dspark._support import files
from dspark._text.prompts import read_prompts

CASES = int(os.environ.get("DSPARK_FUZZ", 0))
fuzz = settings(
    max_examples=CASES or 150, derandomize=not CASES, deadline=None, database=None, suppress_health_check=HealthCheck
)
CONVERTED = FIXTURES.parent / "gguf"
EDGES = [0, 1, -1, 2, 3, 64, 65, 2**22, 2**24, 2**24 + 1, 2**31, 2**32, 2**63, 2**64 - 1, 1e-320, 1e308, 0.5]
VALUES = st.recursive(
    st.sampled_from([*EDGES, None, True, False, "", "yarn", "rnn", "sliding_attention"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["factor", "type", "role"]), inner),
    max_leaves=4,
)
TABLES = [
    {"tokens": [1, 8], "steps_per_second": [9, 5], "seconds": {"draft": 1}, "seconds_by_requests": [[1, 0], [4, 1]]},
    {"sample_batch_tokens": [1, 8], "sample_steps_per_sec": [9, 5], "max_batch_tokens": 16},
    {"bias_seconds": 1, "bs_probes": [1, 4], "alpha_seconds": [0, 1], "m_probes": [1, 8], "theta_seconds": [0, 1]},
]


@pytest.fixture
def attempt():
    """Calls a reader, and returns None if it refuses. A run in which all or none were refused has shown nothing."""
    outcomes = Counter()

    def call(reader, *args, **options):
        try:
            result = reader(*args, **options)
        except dspark.Error:
            result = None
        outcomes["refused" if result is None else "read"] += 1
        return result

    yield call
    assert outcomes["read"] >= 3 and outcomes["refused"] >= 3, outcomes


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def changed(data, document):
    """The JSON of a document with one or two values replaced."""
    document = json.loads(json.dumps(document))
    for _ in range(data.draw(st.integers(1, 2))):
        everywhere = list(places(document))
        holder, key = everywhere[data.draw(st.integers(0, len(everywhere) - 1))]
        holder[key] = data.draw(st.sampled_from(EDGES) | VALUES)
    return json.dumps(document).encode()


def damaged(data, content):
    marks = st.sampled_from([bytes([byte]) for byte in b'"[]{},;:\n\r\t\\\0\xff'] + [b"\xff\xfe", b"\\ud800", b"null"])
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(content)))
        content = content[:at] + data.draw(marks | st.binary(max_size=3)) + content[at + data.draw(st.integers(0, 4)) :]
    return content


@fuzz
@given(st.sampled_from(sorted(FILES)), st.sampled_from(["utf-8", "utf-16"]), st.data())
def test_a_damaged_prompt_file(tmp_path, attempt, name, encoding, data):
    (tmp_path / name).write_bytes(damaged(data, FILES[name].encode(encoding)))
    if prompts := attempt(read_prompts, tmp_path / name):
        assert all(prompts)
    else:
        with pytest.raises(dspark.Error, match=name):
            read_prompts(tmp_path / name)


@fuzz
@given(st.data())
def test_a_conversation_of_the_wrong_shape(tmp_path, attempt, smol, data):
    record = {"messages": [{"role": "user", "content": "Q"}, {"from": "gpt", "value": "A"}], "id": [1]}
    (tmp_path / "a.jsonl").write_bytes(changed(data, record))
    if encoded := attempt(lambda: [smol.tokenizer.encode_prompt(each) for each in read_prompts(tmp_path / "a.jsonl")]):
        assert smol.tokenizer.decode(encoded[0]).endswith("<|im_end|>\n<|im_start|>assistant\n")


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).filter(
    lambda text: text == text.strip() and text.lower() != "prompt"
)


@fuzz
@given(st.lists(TEXT, min_size=1, max_size=4), st.sampled_from([None, 1]), st.sampled_from(",;\t"))
def test_any_prompts_survive_being_written_and_read(tmp_path, prompts, indent, delimiter):
    table, records = io.StringIO(), [{"prompt": prompt} for prompt in prompts]
    csv.writer(table, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    lines = "\n".join(json.dumps(record, indent=indent, ensure_ascii=False) for record in records)
    for name, text in {
        "a.csv": table.getvalue(),
        "a.json": json.dumps(records, indent=indent),
        "a.jsonl": lines,
    }.items():
        (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
        assert read_prompts(tmp_path / name) == prompts


@fuzz
@given(st.sampled_from(["original", "specforge", "speculators-sliding", "deepspec-gemma4"]), st.booleans(), st.data())
def test_a_damaged_eagle_drafter(tmp_path, attempt, name, is_pickle_damaged, data):
    config = json.loads((CHAINS / name / "config.json").read_text())
    tensors, file = load_file(CHAINS / name / "model.safetensors"), tmp_path / "pytorch_model.bin"
    torch.save({key: torch.from_numpy(tensor) for key, tensor in tensors.items()}, file)
    if is_pickle_damaged:
        # The list of tensors is at the start of the file.
        content, at = bytearray(file.read_bytes()), data.draw(st.integers(0, 1500))
        content[at] = data.draw(st.integers(0, 255))
        file.write_bytes(content)
    (tmp_path / "config.json").write_bytes(json.dumps(config).encode() if is_pickle_damaged else changed(data, config))
    target = TableTarget(np.zeros(64))
    target.hidden_size, target.num_layers, target.embedding = 32, 8, np.ones((64, 32), np.float32)
    if llm := attempt(dspark.LLM, target, drafter=tmp_path, schedule="block"):
        assert llm.generate([1, 2], greedy(4))[0].token_ids == [0] * 4 and not llm.engine.usage()["drafter_failures"]


@fuzz
@given(st.sampled_from(TABLES), st.data())
def test_a_damaged_cost_table(tmp_path, attempt, table, data):
    (tmp_path / "a.json").write_bytes(changed(data, table))
    if cost := attempt(dspark.CostTable.load, tmp_path / "a.json"):
        assert cost.step_seconds(5, requests=2) > 0
        assert set(dspark.Scheduler(cost, policy="auto").plan([[0.9, 0.5]] * 3)) <= {0, 1, 2}


@fuzz
@given(st.data())
def test_a_damaged_calibration(tmp_path, attempt, data):
    whole = changed(data, {"format_version": 1, "temperatures": [1, 2], "sts_temperatures": [1, 2]})
    (tmp_path / "a.json").write_bytes(damaged(data, whole) if data.draw(st.booleans()) else whole)
    if calibration := attempt(dspark.Calibration.load, tmp_path / "a.json"):
        survival = calibration.survival([[0.75] * len(calibration.temperatures)])
        assert 0.5 <= survival.max() <= 1


def copy_with_damage(source, folder, data):
    shutil.copyfile(source / "config.json", folder / "config.json")
    content = (source / "model.safetensors").read_bytes()
    if data.draw(st.integers(0, 2)):
        (folder / "config.json").write_bytes(changed(data, json.loads((source / "config.json").read_text())))
    else:
        end = 8 + int.from_bytes(content[:8], "little")
        header = changed(data, json.loads(content[8:end]))
        content = len(header).to_bytes(8, "little") + header + content[end:]
        content = damaged(data, content[:40]) + content[40:] if data.draw(st.booleans()) else content
    (folder / "model.safetensors").write_bytes(content)


@fuzz
@given(st.sampled_from(["qwen3-rnn", "gemma4-markov", "speculators-dspark", "zlab-dflash", "zlab-dflash2"]), st.data())
def test_a_damaged_drafter(tmp_path, attempt, name, data):
    copy_with_damage(FIXTURES / name, tmp_path, data)
    width = load_file(FIXTURES / name / "expected.safetensors")["round0.features"].shape[1]
    target = FIXTURES / name / "target" if name.startswith("zlab") else None
    if drafter := attempt(dspark.Drafter.load, tmp_path, target=target):
        drafter.extend([0], np.ones((1, width), np.float32), [1])
        assert drafter.propose([0], [1]).tokens.shape == (1, drafter.num_drafts)


@fuzz
@given(st.data())
def test_a_damaged_model(tmp_path, attempt, tiny_folder, data):
    copy_with_damage(tiny_folder, tmp_path, data)
    if llm := attempt(dspark.LLM, tmp_path, drafter=None, runtime="native", threads=1):
        (answer,) = llm.generate([1], greedy(1))
        assert len(answer.token_ids) == 1 or "NaN" in answer.error


@pytest.fixture(scope="module")
def family_folders(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp("family") for family in FAMILIES}
    for family, folder in folders.items():
        build(family).save_pretrained(folder)
    return folders


@fuzz
@given(st.sampled_from(list(FAMILIES)), st.data())
def test_a_damaged_model_of_any_family(tmp_path, attempt, family_folders, family, data):
    copy_with_damage(family_folders[family], tmp_path, data)
    if llm := attempt(dspark.LLM, tmp_path, drafter=None, runtime="native", threads=1):
        (answer,) = llm.generate([1], greedy(1))
        assert len(answer.token_ids) == 1 or "NaN" in answer.error


@fuzz
@given(st.sampled_from(sorted(CONVERTED.glob("*.gguf"))), st.data())
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_gguf_file_of_any_family_with_damaged_settings_or_shapes(tmp_path, attempt, source, data):
    content = bytearray(source.read_bytes())
    # A number starts 4 bytes after its key. Further on are the items of a list, or the sizes of a tensor.
    names = re.finditer(rb"(?<=\0)(llama|mistral|gemma|qwen|lfm|blk)\w*(\.\w+)+", content)
    at = data.draw(st.sampled_from([found.end() for found in names])) + data.draw(st.sampled_from([4, 4, 12, 16, 20]))
    content[at : at + 4] = data.draw(st.sampled_from([0, 1, 2, 3, 7, 64, 2**24, 2**32 - 1])).to_bytes(4, "little")
    (tmp_path / "a.gguf").write_bytes(content)
    use_gguf(attempt, tmp_path / "a.gguf")


@pytest.fixture(scope="module")
def gguf_model(tiny):
    """A model and the metadata of its tokenizer."""
    metadata = byte_level_metadata(layouts.byte_level(), "qwen2", eos_token_id=1, add_bos_token=False)
    metadata |= {"general.sampling.temp": 0.5, "tokenizer.chat_template": "{{ messages[0].content }}"}
    return tiny("llama", vocab_size=400, hidden_size=32, intermediate_size=64, num_hidden_layers=1), metadata


def use_gguf(attempt, file):
    if llm := attempt(dspark.LLM, file, drafter=None, threads=1):
        (answer,) = llm.generate([1], greedy(1))
        assert len(answer.token_ids) == 1 or "NaN" in answer.error
        with contextlib.suppress(dspark.Error):
            assert isinstance(llm.tokenizer.decode(llm.tokenizer.encode_chat("The tide")), str)


@fuzz
@given(st.data())
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_gguf_file_with_damaged_bytes(tmp_path, attempt, gguf_model, data):
    model, metadata = gguf_model
    file = write(model, tmp_path / "a.gguf", Type.Q4_0, metadata=metadata)
    content = bytearray(file.read_bytes())
    # Most of a header is tokens, so damage is aimed at what follows a name: its type, its length, shape or offset.
    fields = [found.end() for found in re.finditer(rb"GGUF|[a-z_]+(\.[a-z_0-9]+)+", content)]
    numbers = st.sampled_from([each for each in EDGES if isinstance(each, int) and each >= 0])
    for _ in range(data.draw(st.integers(1, 2))):
        at = data.draw(st.sampled_from(fields)) + data.draw(st.integers(-1, 7)) * 4
        patch = data.draw(numbers.map(lambda number: number.to_bytes(8, "little")) | st.binary(min_size=8, max_size=8))
        size = data.draw(st.sampled_from([1, 4, 8]))
        content[at : at + size] = patch[:size]
    file.write_bytes(content)
    use_gguf(attempt, file)


@fuzz
@given(st.data())
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_gguf_file_with_any_metadata(tmp_path, attempt, gguf_model, data):
    model, metadata = gguf_model
    keys = [*metadata, "general.architecture", "split.count", "tokenizer.ggml.scores", "tokenizer.ggml.suppress_tokens"]
    keys += [f"tokenizer.ggml.{role}_token_id" for role in ("bos", "eot", "unknown")]
    keys += [f"llama.{key}" for key in ("context_length", "embedding_length", "block_count", "rope.freq_base")]
    keys += [
        f"llama.attention.{key}" for key in ("head_count", "head_count_kv", "key_length", "layer_norm_rms_epsilon")
    ]
    keys += [f"llama.rope.scaling.{key}" for key in ("type", "factor", "original_context_length")]
    scalars = [None, True, 0, 1, -1, 3, 399, 2**24, 2**31 - 1, 0.0, -0.5, 1e38, math.nan, "llama", "yarn", "a b", "{%"]
    values = st.sampled_from([*scalars, *([each] * 2 for each in scalars[1:])])
    changes = data.draw(st.dictionaries(st.sampled_from(keys), values, min_size=1, max_size=3))
    use_gguf(attempt, write(model, tmp_path / "a.gguf", Type.Q4_0, metadata=metadata | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 2**23}, "the limit is 4194304"),
        ({"hidden_size": 2**40}, "from 1 to 16777216"),
        ({"num_hidden_layers": 10**6}, "the limit is 1024"),
        ({"block_size": 65}, "from 1 to 64"),
        ({"intermediate_size": 2**24}, "has shape"),
    ],
)
def test_a_size_beyond_its_limit_is_refused(tmp_path, changes, message):
    shutil.copytree(FIXTURES / "qwen3-markov", tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        dspark.Drafter.load(tmp_path)


@pytest.mark.parametrize("end", [0.5, 2**32, ["2"]])
def test_an_end_token_that_is_no_id_is_refused(tmp_path, tiny_folder, end):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    with pytest.raises(ValueError, match="eos_token_id must be"):
        dspark.LLM(tmp_path, drafter=None)


def test_files_and_prompts_beyond_their_limits_are_refused(tmp_path, smol):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(1 << 33)
    for read in (dspark.CostTable.load, dspark.Calibration.load, files.read_json):
        with pytest.raises(ValueError, match="bytes"):
            read(tmp_path / "huge.json")
    with pytest.raises(ValueError, match="65536 entries"):
        dspark.CostTable(range(1, 70_001), [1] * 70_000)
    long = "a" * 2 * files.MAX_LINE
    for name, text in {"a.txt": long, "a.json": json.dumps({"prompt": long})}.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match=r"line 1: .*16777216 characters"):
            read_prompts(tmp_path / name)
    with pytest.raises(ValueError, match="the limit is 16777216"):
        smol.generate(long)
