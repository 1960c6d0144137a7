import pytest
from mcp.client.oauth import InMemoryOAuthStore, OAuthApp, RegisteredClient, ServerSettings

from support.agents import over_http, post
from support.provider import CLIENT, SECRET, Provider, query_of, write_sign_in

METADATA = "/.well-known/oauth-protected-resource"
STAFF = {"": {"groups": ["staff"]}}


@pytest.fixture(scope="module")
def running_provider():
    provider = Provider()
    provider.add("ann", groups=["staff"])
    yield provider
    provider.stop()


@pytest.fixture
def provider(running_provider):
    running_provider.reset()
    return running_provider


async def test_the_sdk_finds_the_provider_from_a_refusal(serve, tmp_path, provider):
    provider.metadata = {"code_challenge_methods_supported": ["S256"]}
    write_sign_in(tmp_path, provider, STAFF, agent_scopes=["handbook.read"])
    server = serve()
    url = f"{server.url}/mcp"
    registered = RegisteredClient(issuer=provider.url, client_id=CLIENT, client_secret=SECRET)
    app = OAuthApp(
        "test",
        store=InMemoryOAuthStore(),
        redirect_uri=provider.url + "/{issuer_hash}/callback",
        server_settings={url: ServerSettings(client=registered)},
    )
    begun = await app.auth(url, user_id="ann").start_authorization(session_id="tab")
    assert begun.url.startswith(f"{provider.url}/authorization?")
    assert (query_of(begun.url)["resource"], query_of(begun.url)["scope"]) == (url, "handbook.read")
    async with over_http(server, provider.token(groups=["staff"])) as client:
        assert (await client.call_tool("list_documents")).structured_content["total"] == 2


def test_the_metadata_is_right_behind_a_proxy_and_decides_nothing(serve, tmp_path, provider):
    provider.metadata = {"issuer": f"{provider.url}/"}
    write_sign_in(tmp_path, provider, STAFF)
    server, public = serve(), "https://cag.example/handbook"
    proxied = {
        "Host": "cag.example",
        "X-Forwarded-Proto": "https",
        "X-Forwarded-Prefix": "/handbook/",
    }
    for path in (METADATA, f"{METADATA}/mcp"):
        assert server.http.get(path, headers=proxied).json() == {
            "resource": f"{public}/mcp",
            "authorization_servers": [f"{provider.url}/"],
            "bearer_methods_supported": ["header"],
            "scopes_supported": ["openid", "profile", "email"],
        }
    claims = {"iss": f"{provider.url}/", "groups": ["staff"]}
    assert post(server, "tools/list", provider.token(**claims), proxied).status_code == 200
    for token in (None, provider.token(**claims, aud=f"{public}/mcp")):
        refusal = post(server, "tools/list", token, proxied)
        challenge = f'Bearer resource_metadata="{public}{METADATA}/mcp"'
        assert (refusal.status_code, refusal.headers["www-authenticate"]) == (401, challenge)
    quoting = post(server, "tools/list", headers={"X-Forwarded-Host": 'a", scope="b'})
    assert quoting.headers["www-authenticate"].count('"') == 2


def test_the_metadata_is_there_while_the_provider_is_down(serve, tmp_path, provider):
    provider.is_down = True
    write_sign_in(tmp_path, provider, STAFF)
    assert serve().http.get(METADATA).json()["authorization_servers"] == [provider.url]
