"""OpenAI's protocol, through OpenAI's own client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from scripted import MOON, TIDE, TWO_CALLS, scripted
from servers import MODEL, serving, user
from toys import greedy

from dspark import SamplingParams

STORY = "Tell me about the sea, in French, with emoji."


def text_of(chunks, index=0):
    return "".join(each.delta.content or "" for chunk in chunks for each in chunk.choices if each.index == index)


def test_models(server, smol):
    (model,) = server.openai.models.list().data
    assert (model.id, model.max_model_len) == (MODEL, smol.engine.max_context)
    assert server.openai.models.retrieve(MODEL) == model
    for call in (lambda: server.openai.models.retrieve("owner/other"), lambda: server.chat(model="other")):
        with pytest.raises(openai.NotFoundError, match="ask for 'smol'") as caught:
            call()
        assert caught.value.code == "model_not_found"


def test_a_chat_has_the_types_and_the_counts_of_the_specification(server, smol):
    (expected,) = smol.chat("Say hi.", greedy(None))
    body = {"messages": [user([{"type": "text", "text": "Say hi."}])], "temperature": 0}
    reply = ChatCompletion.model_validate(server.http.post("/v1/chat/completions", json=body).json(), strict=True)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        expected.prompt_tokens,
        len(expected.token_ids),
    )

    streamed = server.http.post(
        "/v1/chat/completions", json=body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    *events, done = [event.removeprefix("data: ") for event in streamed.text.removesuffix("\n\n").split("\n\n")]
    *chunks, last = [ChatCompletionChunk.model_validate_json(event, strict=True) for event in events]
    assert (done, last.choices, last.usage, text_of(chunks)) == ("[DONE]", [], reply.usage, expected.text)
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", *[None] * (len(chunks) - 1)]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [*[None] * (len(chunks) - 1), "stop"]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 1.0, "frequency_penalty": 0.5},
        {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.3, "min_tokens": 20},
        {"stop": [" de", "e "], "include_stop_str_in_output": True},
        {"logit_bias": {2: 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"stop_token_ids": [28, 30], "structured_outputs": {"regex": "[a-z ,.]+"}},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_each_field_means_what_it_does_in_python(server, smol, fields):
    expected = smol.chat(STORY, SamplingParams(n=2, seed=7, max_tokens=20, **fields))
    reply = server.chat(STORY, n=2, seed=7, max_completion_tokens=20, extra_body=fields)
    assert [(each.message.content, each.finish_reason) for each in reply.choices] == [
        (each.text, each.finish_reason) for each in expected
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        expected[0].prompt_tokens,
        sum(len(each.token_ids) for each in expected),
    )
    chunks = list(server.chat(STORY, n=2, seed=7, max_tokens=20, stream=True, extra_body=fields))
    assert [text_of(chunks, index) for index in (0, 1)] == [each.text for each in expected]


def test_64_clients_at_once_get_what_each_gets_alone(server, smol):
    def ask(number):
        fields = {"temperature": number % 2 * 0.9, "seed": number, "max_tokens": 6 + number % 7}
        return f"Name {number} things that are {('red', 'cold', 'loud')[number % 3]}.", fields

    def over_http(number):
        prompt, fields = ask(number)
        if number % 4 < 2:
            return text_of(server.chat(prompt, stream=True, **fields))
        return server.chat(prompt, **fields).choices[0].message.content

    with ThreadPoolExecutor(64) as clients:
        together = list(clients.map(over_http, range(64)))
    assert together == [smol.chat(prompt, SamplingParams(**fields))[0].text for prompt, fields in map(ask, range(64))]


def test_logprobs_of_a_chat_spell_its_text(server, smol):
    fields = {
        "seed": 1,
        "logprobs": True,
        "top_logprobs": 3,
        "extra_body": {"structured_outputs": {"regex": "ǂ[a-z]{4}"}},
    }
    (choice,) = server.chat(STORY, **fields).choices
    scored = choice.logprobs.content
    (expected,) = smol.chat(STORY, SamplingParams(seed=1, logprobs=3, **fields["extra_body"]))
    assert bytes(byte for each in scored for byte in each.bytes).decode() == choice.message.content
    assert [each.logprob for each in scored] == [
        row[id_] for id_, row in zip(expected.token_ids, expected.logprobs, strict=True)
    ]
    assert [[top.logprob for top in each.top_logprobs] for each in scored] == [
        sorted(row.values(), reverse=True)[:3] for row in expected.logprobs
    ]
    assert [
        each for chunk in server.chat(STORY, stream=True, **fields) for each in chunk.choices[0].logprobs.content
    ] == scored
    (ended,) = server.chat("Say hi.", temperature=0, logprobs=True).choices
    assert "".join(each.token for each in ended.logprobs.content) == ended.message.content


def test_completions_take_each_form_of_prompt(server, smol):
    texts = ["One, two,", "Café au"]
    expected, ids = (
        smol.generate(texts, SamplingParams(n=2, seed=0, max_tokens=16)),
        list(map(smol.tokenizer.encode, texts)),
    )
    for prompt, count in ((texts, 4), (ids, 4), (texts[0], 2), (ids[0], 2)):
        reply = Completion.model_validate(server.complete(prompt, n=2, seed=0).to_dict(), strict=True)
        assert [(each.index, each.text) for each in reply.choices] == list(enumerate(e.text for e in expected[:count]))
    chunks = list(server.complete(texts[1], seed=0, echo=True, stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].text for chunk in chunks[:-1]) == texts[1] + expected[2].text
    assert chunks[-1].usage.prompt_tokens == len(ids[1])


def test_an_echoed_prompt_is_scored_as_transformers_scores_it(server, smol_torch):
    model, tokenizer = smol_torch
    prompt = "The tide rises, and the tide falls. " * 40 + "Café"
    for _ in range(2):  # The second time, the prompt is in the prefix cache.
        (choice,) = server.complete(prompt, echo=True, logprobs=1, max_tokens=1, temperature=0).choices
    ids = tokenizer(choice.text, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    scored = choice.logprobs
    assert scored.token_logprobs[0] is None and scored.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)
    assert all(choice.text.startswith(*pair) for pair in zip(scored.tokens, scored.text_offset, strict=True))


def test_a_prompt_can_be_scored_alone(server):
    reply = server.complete("One, two", echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == ("One, two", ["One", ",", " two"], "length")
    assert reply.usage.completion_tokens == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": ""}, "is empty"),
        ({"prompt": []}, "at least 1 item"),
        ({"prompt": [-1]}, "greater than or equal to 0"),
        ({"prompt": [999999]}, "ids are below 49152"),
        ({"prompt": "a", "guided_json": {}}, "use structured_outputs instead"),
    ],
)
def test_a_refusal_says_what_is_wrong(server, fields, message):
    error = server.http.post("/v1/completions", json=fields).json()["error"]
    assert message in error["message"] and error["param"].startswith(list(fields)[-1])


class Verdict(pydantic.BaseModel):
    is_cold: bool
    degrees: int = pydantic.Field(ge=-50, le=50)


def test_response_formats(server):
    reply = server.openai.chat.completions.parse(model=MODEL, messages=[user("Is ice cold?")], response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    free = server.chat(
        'Write the JSON object {"a": 1}.', temperature=0, max_tokens=60, response_format={"type": "json_object"}
    )
    assert isinstance(json.loads(free.choices[0].message.content), dict)


def test_tool_calls_and_reasoning_whole_and_streamed():
    llm, target = scripted()
    calls = ['{"name": "tide", "arguments": {"port": "Oslo"}}', '{"name": "moon", "arguments": {}}']
    target.script = "<think>\nAsk.\n</think>\n\n" + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    with serving(llm) as server:
        (whole,) = server.chat(tools=[TIDE, MOON]).choices
        with server.openai.chat.completions.stream(model=MODEL, messages=[user("Hello")], tools=[TIDE, MOON]) as stream:
            (streamed,) = stream.get_final_completion().choices
        for choice in (whole, streamed):
            message = choice.message
            assert (choice.finish_reason, message.reasoning, message.reasoning_content) == (
                "tool_calls",
                "Ask.",
                "Ask.",
            )
            assert [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls] == [
                (whole.message.tool_calls[0].id, "tide", '{"port": "Oslo"}'),
                (whole.message.tool_calls[1].id, "moon", "{}"),
            ]
        assert whole.message.content is None
        target.script = "High."
        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "12:00"}
        (last,) = server.chat(
            messages=[user("Hello"), whole.message, result], tools=[TIDE], reasoning_effort="none"
        ).choices
        assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("High.", None, "stop")


@pytest.mark.parametrize("template", TWO_CALLS)
def test_each_familys_calls_and_reasoning_come_out_alike_and_go_back_in(template):
    llm, target = scripted(template)
    target.script = TWO_CALLS[template]
    with serving(llm) as server:
        (whole,) = server.chat(tools=[TIDE, MOON]).choices
        with server.openai.chat.completions.stream(model=MODEL, messages=[user("Hello")], tools=[TIDE, MOON]) as stream:
            (streamed,) = stream.get_final_completion().choices
        for choice in (whole, streamed):
            assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "Ask.")
            made = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
            assert made == [("tide", '{"port": "Oslo"}'), ("moon", "{}")] and not choice.message.content
        target.script = "High."
        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "12:00"}
        (last,) = server.chat(messages=[user("Hello"), whole.message, result], tools=[TIDE]).choices
        assert last.message.content == "High."


def test_reasoning_that_a_template_cannot_turn_off_is_not_said_to_be_off():
    with serving(scripted("ministral")[0]) as server, pytest.raises(openai.BadRequestError, match="no effort 'none'"):
        server.chat(reasoning_effort="none")


def test_calls_that_could_not_be_read_are_not_offered():
    with serving(scripted("unknown")[0]) as server:
        with pytest.raises(openai.BadRequestError, match="format that dspark cannot read"):
            server.chat(tools=[TIDE])
        assert server.chat(tools=[TIDE], tool_choice="required").choices[0].finish_reason == "tool_calls"


def test_speculation_tells_how_each_token_came_about(server):
    fields = {"temperature": 0, "max_tokens": 40, "extra_body": {"return_speculation": True}}
    (choice,) = server.chat("Write a Python function that adds two numbers.", **fields).choices
    kinds = [token["kind"] for token in choice.speculation["tokens"]]
    assert "".join(token["text"] for token in choice.speculation["tokens"]) == choice.message.content
    assert kinds[0] == "own" and kinds.count("accepted") == choice.speculation["accepted"]
    chunks = [chunk.choices[0].speculation for chunk in server.chat("Count to twenty.", stream=True, **fields)]
    assert sum(token["kind"] == "accepted" for each in chunks for token in each["tokens"]) == chunks[-1]["accepted"]
    assert "speculation" not in server.chat(max_tokens=1).choices[0].to_dict()


def test_only_equal_salts_share_the_prefix_cache(server):
    def hits(salt):
        before = server.metrics()["dspark_prefix_cache_hit_tokens_total"]
        server.complete("A secret prompt. " * 20, max_tokens=1, extra_body={"cache_salt": salt})
        return server.metrics()["dspark_prefix_cache_hit_tokens_total"] - before

    assert [hits(salt) for salt in (None, "a", "b", "a", None)] == [0, 0, 0, 64, 64]


def test_fields_that_ask_for_nothing_are_taken(server):
    nothing = {"best_of": 1, "audio": None, "modalities": ["text"], "stop": [], "tools": [], "tool_choice": "none"}
    assert server.chat(max_tokens=1, top_p=0, user="a", store=False, metadata={}, extra_body=nothing).choices


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 2}, "best_of"),
        ({"guided_json": {}}, "guided_json"),
        ({"temprature": 0}, "temprature"),
        ({"functions": [{"name": "a"}]}, "functions"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"temperature": "0"}, "temperature"),
        ({"temperature": 2.5}, "temperature"),
        ({"n": 129}, "n"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user\nsystem", "content": "a"}]}, "messages[0].role"),
        ({"messages": [user("\ud800")]}, "messages"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "file:///cat.png"}}])]}, "messages"),
        ({"tools": [TIDE]}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "structured_outputs"),
        ({"structured_outputs": {"json": {"$ref": "other.json"}}}, "structured_outputs"),
        ({"structured_outputs": {"json": {"const": "a" * 300_000}}}, "structured_outputs"),
        ({"structured_outputs": {"json": {"items": {"pattern": "a?" * 9000}}}}, "structured_outputs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"chat_template_kwargs": {"tokenize": False}}, "chat_template_kwargs"),
        ({"structured_outputs": {"grammar": 'start: /[ab]/ more\nmore: "a" more'}}, None),
    ],
    ids=lambda value: f"{value!a:.50}",
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(server, fields, param):
    body = json.dumps({"messages": [user("Hi")], **fields})
    reply = server.http.post("/v1/chat/completions", content=body, headers={"Content-Type": "application/json"})
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)


@pytest.mark.parametrize("words", [9000, 300_000])
def test_a_prompt_that_is_too_long_has_openais_code_even_in_a_stream(server, words):
    for call in (server.chat, server.complete):
        with pytest.raises(openai.BadRequestError) as caught:
            call("word " * words, stream=True)
        assert caught.value.code == "context_length_exceeded"


def test_wrong_bodies_routes_and_methods_get_openais_error_body(server):
    for body in (
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"prompt": "a", "top_p": NaN}',
        b'{"\\ud800": 1}',
    ):
        reply = server.http.post("/v1/completions", content=body, headers={"Content-Type": "application/json"})
        assert reply.status_code == 400 and reply.json()["error"]["message"]
    for path, status in (("/v1/embeddings", 404), ("/docs", 404), ("/v1/completions", 405)):
        reply = server.http.get(path)
        assert reply.status_code == status and reply.json()["error"]["message"]
    assert "/v1/chat/completions" in server.http.get("/openapi.json").json()["paths"]
