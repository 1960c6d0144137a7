"""What docs/api.md tells users to do, on a scripted engine."""

import re
import tomllib

import pytest

from support.servers import user


@pytest.fixture
def example(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/api.md").read_text()
    return lambda language: re.search(rf"```{language}\n(.*?)```", manual, re.DOTALL)[1]


def test_the_sdk_example_asks_four_ways_and_generates_once(serve, example, monkeypatch, capsys):
    server = serve(api_key="key")
    monkeypatch.setenv("CAG_API_KEY", "key")
    exec(example("python").replace("http://127.0.0.1:8000", server.url), names := {})
    assert capsys.readouterr().out.count(names["reply"].choices[0].message.content) == 4
    served = server.status()["tenants"][0]["requests"]
    assert (served["miss"], served["exact"]) == (1, 3)


def test_a_reply_sent_back_as_it_came_is_the_same_conversation_in_both_apis(serve):
    client = serve().openai()
    first, second = user("How long is leave?"), user("And abroad?")
    message = client.chat.completions.create(model="cag", messages=first).choices[0].message
    output = client.responses.create(model="cag", input=first).output
    chat = client.chat.completions.create(model="cag", messages=[*first, message, *second])
    response = client.responses.create(model="cag", input=[*first, *output, *second])
    assert (chat.cag["cache"], response.cag["cache"]) == ("miss", "exact")


def test_the_setting_for_open_webui_keeps_its_tasks_out_of_the_most_asked(serve, example):
    server = serve(**tomllib.loads(example("toml")))
    for question in ["How long is leave?", "### Task:\nName this chat."] * 2:
        server.text(question)
    assert [each["question"] for each in server.admin("top").json()] == ["How long is leave?"]
