import pytest

from support.browser import PATIENCE_MS, launch_chromium, playwright

WATCH_POLICY = """
    addEventListener("securitypolicyviolation", (event) =>
        reportFault(`${event.violatedDirective} blocked ${event.blockedURI}`))
"""


@pytest.fixture(scope="package")
def browser():
    """One for this folder. Playwright's event loop would be in the way of async tests elsewhere."""
    with playwright() as driver:
        yield launch_chromium(driver)


@pytest.fixture
def visit(browser):
    """Opens the page. Any script error, policy violation or stray request fails the test."""
    contexts, faults = [], []

    def open_page(server, view="", under="/", **options):
        root = server.url + under
        context = browser.new_context(reduced_motion="reduce", **options)
        contexts.append(context)
        context.set_default_timeout(PATIENCE_MS)
        context.expose_function("reportFault", lambda fault: faults.append(fault))
        context.add_init_script(WATCH_POLICY)
        context.on("weberror", lambda failure: faults.append(failure.error))
        context.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))

        def inspect(request):
            keyed = "key-" in request.url or server.admin_key in request.url
            if keyed or not request.url.startswith(root):
                faults.append(request.url)

        def strip_sub_path(route):
            route.continue_(url=route.request.url.replace(root, f"{server.url}/"))

        context.on("request", inspect)
        if under != "/":
            context.route(f"{root}**", strip_sub_path)
        page = context.new_page()
        page.goto(root + view)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
