import openai
import pytest
from openai.types.responses import Response

from cagserver.errors import Unavailable
from support.servers import user


def test_it_shares_the_cache_with_chat(serve):
    server = serve()
    text = server.text([{"role": "system", "content": "Be kind."}, *user("Hi")], max_tokens=50)
    reply = server.openai().responses.create(
        model="m", instructions="Be kind.", input="Hi", max_output_tokens=50, store=False
    )
    assert (reply.output_text, reply.cag["cache"], reply.status) == (text, "exact", "completed")
    assert reply.usage.input_tokens_details.cached_tokens > 0


def test_the_sdk_assembles_a_stream_with_reasoning_and_can_send_it_back(serve):
    server = serve()
    server.engine.script = lambda call: ["<think>", "hm", "</think>", "25", " days."]
    client = server.openai()
    for cache in ("miss", "exact"):
        with client.responses.stream(model="m", input=user("Hi")) as stream:
            events = list(stream)
            final = stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert ("".join(deltas), final.output_text, final.cag["cache"]) == ("25 days.",) * 2 + (
            cache,
        )
        assert final.output[0].content[0].text == "hm"
    first = client.responses.create(model="m", input="Hi")
    client.responses.create(model="m", input=[*user("Hi"), *first.output, *user("More?")])
    assert "assistant\n25 days.<|im_end|>" in server.engine.calls[-1].own_text


def test_a_cut_answer_is_incomplete_and_valid_by_the_sdks_types(serve):
    reply = serve().http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 2})
    parsed = Response.model_validate(reply.json())
    assert (parsed.status, parsed.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_state_is_refused_by_name(serve):
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        serve().openai().responses.create(model="m", input="Hi", previous_response_id="resp_1")


def test_a_failure_in_the_stream_raises_in_the_sdk(serve):
    server = serve()
    server.engine.script = lambda call: ["Half", Unavailable("The engine died.")]
    with pytest.raises(openai.APIError, match="engine died"):
        list(server.openai().responses.create(model="m", input="Hi", stream=True))
