from cagserver.app.service import Service
from cagserver.app.status import describe
from cagserver.cli.welcome import show_welcome
from cagserver.engines.protocol import Attention


def test_attention_is_unknown_while_starting(settings_with):
    assert describe(Service(settings_with)).attention is None


def test_status_follows_the_attention_that_really_runs(serve, capsys):
    server = serve()
    assert (server.status()["attention"], server.status()["warnings"]) == ("shared", [])
    assert "Attention  shared: a corpus is read once a step" in server.cag("status").stdout

    server.engine.attention = Attention("stock", "The settings ask for it.")
    assert (server.status()["attention"], server.status()["warnings"]) == ("stock", [])

    server.engine.attention = Attention("stock", "It gave other numbers.", is_fallback=True)
    status = server.status()
    assert (status["engine"]["attention_detail"], status["ready"]) == (
        "It gave other numbers.",
        True,
    )
    (warning,) = status["warnings"]
    assert "fell back" in warning and "It gave other numbers." in warning
    show_welcome(server.service, server.url)
    for shown in (server.cag("status").stdout, capsys.readouterr().out):
        assert "stock: a corpus is read again for each request. It gave other numbers." in shown


def test_status_says_whether_the_weights_were_rounded(serve):
    server = serve()
    assert server.status()["engine"]["weight_dtype"] == "model"
    server.service.int8_weights = True
    assert server.status()["engine"]["weight_dtype"] == "int8"
