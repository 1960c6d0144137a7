"""How an answer's text is shown."""

import random
import re
import threading

from support.page import (
    MARKUP,
    answering,
    ask,
    button,
    expect,
    send,
)

FACTS = [
    *["20*30*40 cm", "长*宽*高", "2**10 or 2**20", "(a+b)**2 + (c)**3", "5* or 4* hotels"],
    *["*.md and *.txt", "src/**/a/**/b", "/home/*/logs/*", "*draft*", "COUNT(*) or MAX(*)", "***"],
    *["***-**-1234", "* * * * * run", "0 */5 * * *", "*args, **kwargs", "* Not today", "*123*1#"],
    *["3~5 days, or 7~10 days", "3~~5 or 7~~10", "~$5 to ~$9", "__init__.py", "_a_ and __b__"],
    *[r"\\files01\public\_templates", r"C:\[x]\*.md", "C:\\temp\\\nD:", r"^\d+\.\$"],
    *["1979.", "1979. A good year", "007) Bond", "3. c\nor\n7. g", "- 5 °C", "+ 49 30", "-"],
    *["> 5 days", ">= 5", ">50 staff", "> $100", "# of seats", "# 4", "Total\n===", "[1]: Smith"],
    *["&copy=1 &amp; &#36;", "Article [5](b)", "a <br> b", "<a@b.example>", "it`s 5 o`clock"],
    *["https://a.example/_x_/a*b*?c=~1", "first_last_@a.example", "a  b", "Press #"],
]
MARKDOWN = {
    "**a** and **20*30*40**/b, *c d*.": "<strong>a</strong> and <strong>20*30*40</strong>/b, "
    "<em>c d</em>.",
    "是**25天**的 ~~old~~ `a**b**`": "是<strong>25天</strong>的 <del>old</del> <code>a**b**</code>",
    "(www.a.example/b_(c)).": '(<a href="https://www.a.example/b_(c)">www.a.example/b_(c)</a>).',
    "## C #\n---\n> a\n> 5 b": "<h2>C #</h2><hr><blockquote>a</blockquote>&gt; 5 b",
    "3. a\n  - b\n  - c\n\n7. d": "<ol><li>3. a<ul><li>b</li><li>c</li></ul></li>"
    "<li>7. d</li></ol>",
    "a|b\n-|-:\n`c|d`|e\\|f|g": '<table><tr><th>a</th><th align="right">b</th></tr><tr>'
    '<td><code>c|d</code></td><td align="right">e|f</td><td>g</td></tr></table>',
}


def test_markdown_streams_and_can_be_copied(visit, serve):
    rest = threading.Event()
    steps = ["<think>Look it up.</think>", "It is **25**.\n\n", rest]
    table, code = "| A | B |\n|--|--:|\n| x<br>y | 2 |\n\n", "```sh\necho '<b>' 😀\n```"
    server = answering(serve(), *steps, table, code)
    page = visit(server, permissions=["clipboard-read", "clipboard-write"])
    turn = send(page, "How many?")
    expect(turn.locator("strong")).to_have_text("25")
    expect(button(page, "Stop")).to_be_visible()
    expect(turn.locator(".reasoning p")).to_have_text("Look it up.")
    rest.set()
    expect(turn.locator("td")).to_have_text(["x y", "2"])

    button(page, "Copy answer").click()
    assert page.evaluate("navigator.clipboard.readText()") == steps[1] + table + code
    # As on plain HTTP under a name other than localhost.
    page.evaluate("navigator.clipboard.writeText = undefined")
    button(page, "Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "echo '<b>' 😀"


def test_hostile_markdown_stays_text(visit, serve):
    server = serve()
    elsewhere = server.url.replace("127.0.0.1", "localhost")
    html = [MARKUP, "<script>alert(1)</script>", "<style>*{color:red}</style>", "List<String>"]
    links = ["[a](javascript:alert(1))", "[b](data:text/html,x)", "[c](admin/status)", "[d](//x)"]
    outward = [f"![chart]({elsewhere}/x.png)", f"[portal]({elsewhere}/portal)"]
    answering(server, "\n\n".join([*html, *links, *outward, f"```{MARKUP}\nx\n```"]))
    page = visit(server)
    turn = ask(page, MARKUP)
    expect(turn.locator(".question")).to_have_text(MARKUP)
    expect(turn.locator(".prose > p")).to_have_text([*html, *links, "chart", "portal"])
    expect(turn.locator("img, script, style")).to_have_count(0)
    expect(turn.locator("a")).to_have_count(2)
    expect(turn.locator("a[target=_blank][rel='noopener noreferrer']")).to_have_count(2)

    answering(server, "> " * 5000 + "deep")
    expect(ask(page, "And nested?").locator(".prose")).to_contain_text("deep")


def test_no_mix_of_markup_yields_an_active_element(visit, serve):
    bits = [MARKUP, "<svg onload=alert(1)>", "<a href='", "javascript:alert(1)", "![", "[", "]("]
    bits += [")", "]: ", "`", "```", "\n", "\n\n", "|", "|-|", "<br>", "<code>", "<!--", '"', "<"]
    bits += [">", "- [x] ", "&#106;", "**", "\\", " ", "x", "mailto:a@b"]
    bits += [" **x** ", "[x](mailto:a@b)"]
    chance = random.Random(6)
    texts = ["".join(chance.choices(bits, k=chance.randint(3, 25))) for _ in range(500)]
    found = visit(serve()).evaluate(
        """async (texts) => {
            const { renderMarkdown } = await import("./static/js/markdown/blocks.js");
            const box = document.createElement("div");
            box.append(...texts.flatMap(renderMarkdown));
            box.querySelectorAll(".code-head button").forEach((ours) => ours.remove());
            const all = [...box.querySelectorAll("*")];
            return {
                tags: all.map((each) => each.localName),
                attributes: all.flatMap((each) => each.getAttributeNames()),
                schemes: [...box.querySelectorAll("a")].map((link) => link.protocol),
            };
        }""",
        texts,
    )
    inert = "a blockquote code div em h1 h2 hr li p pre span strong table tbody td th thead tr ul"
    assert {"a", "code", "strong"} <= set(found["tags"]) <= set(inert.split())
    assert set(found["attributes"]) <= {"class", "href", "rel", "tabindex", "target", "title"}
    assert set(found["schemes"]) == {"mailto:"}


def test_markdown_changes_no_fact(visit, serve):
    page = visit(serve())
    render = """async (texts) => {
        const { renderMarkdown } = await import("./static/js/markdown/blocks.js");
        return texts.map((text) => renderMarkdown(text).map((e) => e.textContent).join("\\n"));
    }"""
    assert page.evaluate(render, FACTS) == FACTS

    chance, cases = random.Random(19), []
    within_a_line = [fact for fact in FACTS if "\n" not in fact]
    for _ in range(600):
        facts = ", then ".join(chance.sample(within_a_line, 3))
        frame = chance.choice(["Use {}.", "- Use {} now\n- Go", "## Use {}", "> Use {}", "2) A {}"])
        cases.append((frame.format(facts), facts))
    shown = page.evaluate(render, [text for text, _ in cases])
    assert [facts for (_, facts), text in zip(cases, shown, strict=True) if facts not in text] == []

    markup = """async (texts) => {
        const { renderMarkdown } = await import("./static/js/markdown/blocks.js");
        return texts.map((text) => renderMarkdown(text).map((e) => e.outerHTML).join(""));
    }"""
    layout = re.compile(r' (class|title|target|rel)="[^"]*"|</?(p|div|span|thead|tbody)\b.*?>')
    shown = [layout.sub("", html) for html in page.evaluate(markup, [*MARKDOWN])]
    assert shown == [*MARKDOWN.values()]


def test_a_citation_follows_its_claim_in_any_markup(visit, serve):
    cases = {
        "😀😀 One.^ 😀 Two.^": "😀😀 One.^ 😀 Two.^",
        "**It is 25.**^ **Or 30**.^": "It is 25.^ Or 30.^",
        "See [this](https://a.example/Ask.b).^ Ask `a b`^ now.": "See this.^ Ask a b^ now.",
        "| a | b |\n|-|-|\n| 1 | 2 |^\n| 3 | 4 |": "ab12^34",
        "1. One^\n2. Two\n\n```\nrun\n```^\nEnd": "1. One^2. Tworun^End",
    }
    shown = visit(serve()).evaluate(
        """async (cases) => {
            const { renderMarkdown } = await import("./static/js/markdown/blocks.js");
            const { markCitations } = await import("./static/js/chat/citations.js");
            return cases.map((marked) => {
                const parts = marked.split("^"), box = document.createElement("div");
                let end = 0;
                const citations = parts.slice(0, -1).map((part) =>
                    ({ end: (end += [...part].length), source: 0, quote: "" }));
                box.append(...renderMarkdown(parts.join("")));
                markCitations(box, parts.join(""), { sources: [{ path: "a" }], citations });
                box.querySelectorAll(".number").forEach((mark) => mark.replaceWith("^"));
                return box.textContent;
            });
        }""",
        [*cases],
    )
    assert shown == [*cases.values()]
