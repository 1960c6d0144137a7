"""What a page's reader sees, in the markup that generators write. Unseen text spells SECRET."""

import random
import re

import pytest

from cagserver.documents.conversion import Conversion, Unreadable
from cagserver.documents.filetypes import ONLY_LINKS
from cagserver.documents.formats.web import convert_html

STEPS = {"Windows": "Run setup.exe.", "macOS": "Run brew.", "Linux": "Run apt."}


def read(markup):
    return convert_html(Conversion(markup))


def each(template):
    """Once for each tab. `{hidden}` and `{none}` hide all but the first."""
    return "".join(
        template.format(
            n=n,
            label=label,
            step=step,
            hidden="hidden" * bool(n),
            none='style="display:none"' * bool(n),
            active="active" * (not n),
        )
        for n, (label, step) in enumerate(STEPS.items())
    )


TABS = {
    "Docusaurus": f"<div><ul role=tablist>{each('<li role=tab>{label}')}</ul>"
    f"<div>{each('<div role=tabpanel {hidden}><p>{step}</div>')}</div></div>",
    "ARIA": f"<div role=tablist>{each('<button role=tab aria-controls=p{n}>{label}</button>')}"
    f"</div>{each('<div id=p{n} role=tabpanel {hidden}>{step}</div>')}"
    "<div role=tabpanel hidden>SECRET</div>",
    "labelled by": f"<div role=tablist>{each('<a role=tab id=t{n}>{label}</a>')}</div><hr>"
    f"{each('<section role=tabpanel aria-labelledby=t{n} {hidden}>{step}</section>')}",
    "Bootstrap 5": "<style>.tab-content>.tab-pane{display:none}.tab-content>.active{display:block}"
    "</style><nav><div class='nav nav-tabs'>"
    + each("<button data-bs-toggle=tab data-bs-target=#p{n}>{label}</button>")
    + "</div></nav><div class=tab-content>"
    + each("<div class='tab-pane {active}' id=p{n}>{step}<p hidden>SECRET</div>"),
    "Bootstrap 3": f"<ul class='nav nav-pills'>{each('<li><a href=#p{n}>{label}</a>')}"
    "<li hidden><a href=#old>SECRET</a></ul>"
    f"{each('<div id=p{n} {none}>{step}</div>')}<div id=old hidden>SECRET</div>",
    "jQuery UI": f"<div id=tabs><ul>{each('<li><a href=#p{n}>{label}</a>')}</ul>"
    f"{each('<div id=p{n} {none}>{step}</div>')}</div>",
    "MkDocs": f"<div class=tabbed-set>{each('<input type=radio id=t{n}>')}"
    f"<div class=tabbed-labels>{each('<label for=t{n}>{label}</label>')}</div>"
    f"<div class=tabbed-content>{each('<div class=tabbed-block><p>{step}</div>')}</div></div>",
    "Sphinx": "<style>.sd-tab-content{display:none}input:checked+label+div{display:block}</style>"
    "<div class=sd-tab-set>"
    + each("<input type=radio><label>{label}</label><div class=sd-tab-content>{step}</div>"),
    "by hand": "<style>.city{display:none}</style><div class=tab>"
    + each("<button onclick=\"show(event, 'p{n}')\">{label}</button>")
    + f"</div>{each('<div class=city id=p{n}>{step}</div>')}",
    "wrapped": f"<div role=tablist><div>{each('<a role=tab href=a.html#p{n}><p>{label}</p></a>')}"
    f"</div></div>{each('<div id=p{n} {hidden}>{step}</div>')}",
    "made by a script": each("<div class=tab-pane data-title={label} {none}>{step}</div>"),
    "Zendesk": f"<div class=tabs><p class=tabs-menu>{each('<span>{label}</span>')}</p>"
    f"{each('<div class=tab {none}>{step}</div>')}</div>",
}


@pytest.mark.parametrize("kind", TABS)
def test_each_tab_is_read_under_its_label(kind):
    expected = "\n\n".join(f"{label}:\n\n{step}" for label, step in STEPS.items())
    assert read(TABS[kind]).text == expected


@pytest.mark.parametrize(
    "markup",
    [
        "<details><summary>Refunds</summary><p>In 30 days.</details>",
        "<h3><button aria-controls=a>Refunds</button></h3><div id=a hidden>In 30 days.</div>",
        "<h3><button aria-expanded=false>Refunds</button></h3><div hidden>In 30 days.</div>",
        "<style>.panel{display:none}</style><button class=accordion>Refunds</button>"
        "<div class=panel>In 30 days.</div>",
        "<style>.a{display:none}.q.open .a{display:block}</style>"
        "<div class=q><b>Refunds</b><p class=a>In 30 days.</div>",
        "<div class=expand-control>Refunds</div>"
        "<div class=expand-content style='display:none'>In 30 days.</div>",
        "<p>Refunds <span id=more hidden>In 30 days.</span><button onclick=go()></button>"
        "<script>function go() { document.getElementById('more').hidden = false }</script>",
        "<button popovertarget=a>Refunds</button><p>Text<div id=a hidden>In 30 days.</div>",
        "<p>Refunds<div hidden id=S:0>In 30 days.</div>",
    ],
)
def test_what_a_click_reveals_is_read_and_what_is_hidden_beside_it_is_not(markup):
    unseen = "<p id=old hidden>SECRET</p><a href=#old>Old</a><p style='display:none'>SECRET"
    unseen += "</p><button onclick=save()>Save</button><p class=old-answer hidden>SECRET"
    text = read(f"<main><div class=faq>{markup}</div>{unseen}</main>").text
    assert re.search("Refunds.*In 30 days", text, re.S)
    assert "SECRET" not in text


LISTS = {
    "<ol type=a><li>x<li>y</ol>": "a. x\nb. y",
    "<ol type=I start=4><li>x<li value=9>y<li>z</ol>": "IV. x\nIX. y\nX. z",
    "<ol><div><li>x</li></div><div><li>y</li></div></ol>": "1. x\n2. y",
    "<ol reversed><li>x<li>y</ol>": "2. x\n1. y",
    "<ol type=a start=27><li>x<li>y</ol>": "aa. x\nab. y",
    "<ol type=i start=0><li>x<li type=A>y</ol>": "0. x\nA. y",
    "<ol><li>x<li hidden>SECRET<li>y</ol>": "1. x\n2. y",
    "<ol style='list-style-type: lower-roman'><li>x</ol>": "i. x",
    "<ol class='upperalpha simple'><li><p>x</ol>": "A. x",
    "<style>ol ol{list-style:lower-alpha}</style><ol><li>x<ol><li>y</ol><li>z</ol>": (
        "1. x\n   a. y\n2. z"
    ),
    "<style>ol{list-style:none}li::before{content:'(' counter(n, lower-alpha) ') '}</style>"
    "<ol><li>x<li>y</ol>": "(a) x\n(b) y",
    "<style>li:before{content:counters(n, '.')}</style><ol start=4><li>x<ol><li>y</ol></ol>": (
        "4 x\n  4.1 y"
    ),
    "<ul><li>x<ul><li>y</ul><li><p>z<pre>a\n b</pre></ul>": (
        "- x\n  - y\n- z\n\n  ```\n  a\n   b\n  ```"
    ),
}
MARKUP = {
    "<p>$250<sup>2</sup>, 10<sup>6</sup>, H<sub>2</sub>O": "$250 [2], 10^6, H2O",
    "<p><b>$250</b><sup><b>2</b></sup>": "**$250** [2]",
    "<p>10<sup><a href=#n>2</a></sup> or 10<a href=#n><sup>3</sup></a>": "10 [2] or 10 [3]",
    "<style>.c{vertical-align:super}</style><p>$250<span class=c>2</span>": "$250 [2]",
    "<style>sup{vertical-align:baseline}</style>$250<sup>2</sup>": "$250 [2]",
    "<p>$250<a href=#n>*</a><a href=#p>¶</a>": "$250*",
    "<table><tr class=header><th><a href=/a>A</a><th>%<tr style='text-decoration:line-through'>"
    "<td>x<td>1</table>": "| [A](/a) | % |\n| --- | --- |\n| ~~x~~ | ~~1~~ |",
    "<p>$250<a class=footnote-reference href=#n>[1]</a>": "$250 [1]",
    "<p><math><msup><mn>10</mn><mn>6</mn></msup></math>": "10^6",
    "<p><span style='text-decoration:line-through'>$60</span> $40": "~~$60~~ $40",
    "<p><b>1</b><b>00</b> ****": "**100** ****",
    "<p>$250<sup>2</sup>/month, $9<sup>/mo</sup>, 1<sup>1</sup>/<sub>2</sub>": (
        "$250 [2]/month, $9/mo, 1 1/2"
    ),
    "<table><tr><th>A<th>B<tr><input type=hidden><td>1<td>2</table>": (
        "| A | B |\n| --- | --- |\n| 1 | 2 |"
    ),
    "<table><tr><th>A<th>B<tr><td><i class='fa fa-times'></i><td><i class=icon-check></i>"
    "<tr><td><svg><title>No</title></svg><td><a href=#n>✓</a></table>": (
        "| A | B |\n| --- | --- |\n| ✗ | ✓ |\n| No | ✓ |"
    ),
    "<del><h2>Old</h2><table><tr><th>A<th>B<tr><td>1<td>2</table></del>": (
        "## ~~Old~~\n\n| ~~A~~ | ~~B~~ |\n| --- | --- |\n| ~~1~~ | ~~2~~ |"
    ),
    "<pre><ol><li>cd a<li>rm b</ol>c<div>d\n</div><div>e</div></pre>": (
        "```\ncd a\nrm b\nc\nd\ne\n```"
    ),
    "<div class=linenos><pre><span class=lineno>1</span>make</pre></div>": "```\nmake\n```",
    "<div style='white-space:pre-wrap'>a:\n  b: 2</div>c\nd": "a:\n  b: 2\n\nc d",
    "<span class=katex-html>x=5</span>": "x=5",
    "<ul><li><svg aria-label=No></svg>SSO<li><i class='fa fa-times'></i> API</ul>": (
        "- No SSO\n- ✗ API"
    ),
    "<table><tr><th>A<th>B<tr><td>1<td><pre>cd a\nls</pre></table>": (
        "| A | B |\n| --- | --- |\n| 1 | `cd a` `ls` |"
    ),
    # Neither has tabs, so nothing is a label.
    "<div class=panel><div class=pills><u>a</u> <u>b</u></div><p>c<p>d": "a b\n\nc\n\nd",
    "<div class=tab-content><div class=tab-pane>a</div><div class=tab-pane>b</div></div>"
    "<div class=panel>c</div><div class=panel>d</div>": "a\n\nb\n\nc\n\nd",
    "<style>.n{display:block}</style><p><span class=n>5</span><span class=n>6</span>": "5 6",
    "<div style='display:flex'><span>5</span><span>6</span>7</div>": "5 6 7",
    "<table><tr><th>A<th>B<tr><td>x<td>5<small class=d-block>6</small></table>": (
        "| A | B |\n| --- | --- |\n| x | 5 6 |"
    ),
    "<p class=flex><span>$</span><span>19</span><span>.99</span><sup>2</sup>": "$19.99 [2]",
    "<style>.n{color:red}</style><p><span class=n>5</span><span class=n>6</span>": "56",
    "<p># of days": "\\# of days",
    "<pre><code class=language-sh><div># a</div><div>b</div></code></pre>": "```sh\n# a\nb\n```",
    "<table><tr><th>A<th>B<tr><td rowspan=2>x<td>1<tr><td>2</table>": (
        "| A | B |\n| --- | --- |\n| x | 1 |\n| | 2 |"
    ),
    "<table><tr><td><a href=/a>a</a><td>1<tr><td><a href=/b>b</a><td><i title=Yes></i></table>": (
        "| [a](/a) | 1 |\n| --- | --- |\n| [b](/b) | Yes |"
    ),
    "<table><tr><td><h2>T</h2><table><tr><th>A<th>B<tr><td>1<td>2</table><td>Side</table>": (
        "## T\n\n| A | B |\n| --- | --- |\n| 1 | 2 |\n\nSide"
    ),
}


@pytest.mark.parametrize(("markup", "text"), (LISTS | MARKUP).items())
def test_markdown(markup, text):
    assert read(markup).text == text


LINKS = "".join(f"<li><a href=/{name}>{name}</a>" for name in ("Badges", "Parking", "Travel"))
PAGE = "<h1>Leave</h1><p>It is 25 days."
CREDIT = "<p>© 2026 Acme Ltd. All rights reserved. | Made with <a href=//x.example>Tool 1.2</a>"
SITES = {
    "landmarks": f"<a href=#m>Skip to content</a><header><a href=/><img alt=Logo></a>Acme<nav><ul>"
    f"{LINKS}</ul></nav><form role=search><input><button>Go</button></form></header><main id=m>"
    f"<nav><h2>On this page</h2><ul>{LINKS}</ul></nav><article>{PAGE}</article></main>"
    f"<footer><h4>More</h4><ul>{LINKS}</ul>{CREDIT}</footer>",
    "classes": f"<div class=has-sidebar><div class=sideBar_x1><h3>Topics</h3><ul>{LINKS}</ul></div>"
    f"<div>{PAGE}</div><div class=pager><a href=/b>Next</a></div></div><div id=footer>{CREDIT}",
    "long sidebar": f"<aside><h3>Staff</h3><ul>{LINKS * 4}<li class=current><a href=/leave>Leave"
    f"</a></ul></aside><main>{PAGE}</main>",
    "no names": f"<div><a href=/>Home</a> | <a href=/b>Badges</a></div><ul>{LINKS}</ul>{PAGE}",
    "numbered menu": f"<nav><ul><li><span>1. Start</span><ul>{LINKS}<li><a href=/k>KB5012345</a>"
    f"<li><a href=/n>2026-03-04 news</a></ul><li><label>Version 2</label></ul></nav>{PAGE}",
    "layout table": f"<table><tr><td><ul>{LINKS}</ul><td>{PAGE}</table>",
    "Confluence": f"<div id=main><div id=main-header><ol id=breadcrumbs>{LINKS}</ol></div>{PAGE}"
    "</div><div id=footer role=contentinfo><p>Document generated by Confluence on Mar 4, 2026 "
    "10:00</p><a href=//x.example>Atlassian</a></div>",
    "Zendesk": f"<main role=main><aside class=article-sidebar><span class=sidenav-title>Articles "
    f"in this section</span><ul>{LINKS}</ul></aside><article>{PAGE}<footer>"
    "<div class=article-votes><h2>Useful?</h2><button>Yes</button><small>3 out of 4 found this "
    "helpful</small></div><div class=article-return-to-top><a href=#top>Return to top</a></div>"
    f"</footer><div class=article-relatives><h2>Related articles</h2><ul>{LINKS}</ul></div>"
    "</article></main><div class=cookie-banner>We use cookies.<button>Accept</button></div>",
}


@pytest.mark.parametrize("kind", SITES)
def test_a_page_is_read_without_its_site(kind):
    page = read(f"<title>Leave | Acme</title>{SITES[kind]}")
    assert (page.text, page.title, page.reason) == ("# Leave\n\nIt is 25 days.", "Leave", None)


@pytest.mark.parametrize("inner", [f"<ul>{LINKS}</ul>", f"<h3>Staff</h3><ul>{LINKS * 4}</ul>"])
def test_links_that_may_be_no_menu_go_with_a_note_whose_advice_works(inner):
    def beside(sidebar):
        return read(f"<main>{PAGE}</main><aside>{sidebar}</aside>")

    assert beside(inner).text == "# Leave\n\nIt is 25 days."
    assert "links in its sidebar" in beside(inner).reason
    labelled = beside(inner.replace("<ul>", "<p>Ask:<ul>"))
    assert "Parking" in labelled.text
    assert labelled.reason is beside(f"<nav>{inner}</nav>").reason is None


FACTS = {
    "<p>Call 020 7946 0000": "020 7946 0000",
    "<a href=mailto:hr@example.com>Write to us</a>": "hr@example.com",
    "<p>© 2026 Acme. Prices do not include VAT.": "do not include VAT",
    "<p>© 2026 Acme, all prices include VAT": "include VAT",
    "<p>Copyright in your work stays with you.": "stays with you",
    "<p>The site is powered by solar panels.": "solar",
    "<p>© 2026 Acme, 12 High Street": "12 High Street",
    "<p>Open Monday to Friday, 9 to 17": "9 to 17",
    "<p>The office is closed today.": "closed today",
    "<p>办公室周末不开放。": "周末",
    "<address>High Street</address>": "High Street",
    "<ul><li><a href=/pro>Pro</a> $20</ul>": "$20",
    "<a href=form.pdf>Expense form</a>": "form.pdf",
    "<table><tr><th>Plan<th>Seats<tr><td><a href=/pro>Pro</a><td>Many</table>": "| Many |",
}
PLACES = [
    *(f"<{tag}>{{}}</{tag}>" for tag in ("header", "footer", "aside", "nav", "div")),
    *(f"<div class={name}>{{}}</div>" for name in ("menu", "sidebar", "toc", "share", "footer")),
]


@pytest.mark.parametrize("fact", FACTS)
def test_a_fact_stays_wherever_it_stands(fact):
    for place in PLACES:
        part = place.format(f"<ul>{LINKS}</ul>{fact}")
        for markup in (f"{part}<main>{PAGE}</main>", f"<main>{PAGE}{part}</main>", part + PAGE):
            assert FACTS[fact] in read(markup).text, markup


@pytest.mark.parametrize(
    "markup",
    [
        f"<h1>Forms</h1><ul>{LINKS}</ul>",
        f"<ul>{LINKS}</ul>",
        f"<main><h1>Forms</h1><section id=navigation><h2>Where</h2><ul>{LINKS}</ul></section>",
        "<main><h1>Canteen</h1><ul class=menu><li><a href=/a>Parking</a></ul></main>",
        "<main><div class=card-header><a href=/a>Parking</a></div></main>",
        "<main><div class=search-help><p>Type Parking</p></div></main>",
        "<main><div class=feedback><p>Say what you think of <a href=/p>Parking</a>.</div></main>",
        "<main><div class=hero-copy><p>Parking is free.</p><button>Book</button></div></main>",
        f"<main>{PAGE}</main><aside><h3>Parking</h3>Level B</aside>",
        f"<main>{PAGE}</main><footer><p>Parking is free</p><ul><li><a href=/>x</a></ul>",
        "<main><div class=feedback><p>Parking complaints take 5 days.</p><button>Send</button>",
        f"<h2>Tools</h2><ul>{LINKS}</ul><h1>Appendix</h1>",
        f"<main><h2>Tools</h2><ul>{LINKS}</ul><article>New</article></main>",
        f"<main><h1>Pay</h1><div class=share-options><ul>{LINKS}</ul></div></main>",
        f"<a href=/news>Parking is closed on Friday.</a><main>{PAGE}</main>",
        f"{PAGE}<div class=header><button>Parking?</button></div><div>Level B</div>",
        f"{PAGE}<section><header><h2><a href=/p>Parking</a></h2></header><p>$20</section>",
        f"<main>{PAGE}</main><aside><dl><dt>Team<dd><a href=/p>Parking</a></dl></aside>",
        f"<main>{PAGE}</main><aside><label>Team</label> Parking</aside>",
        f"{PAGE}<aside><h3>Team</h3><a href=/p>Parking</a></aside>",
        f"<main>{PAGE}</main><aside><h3>Approved by</h3><ul>{LINKS}</ul></aside>",
        f"{PAGE}<dl class=sidebar><dt>Owners<dd><a href=/p>Parking</a>, <a href=/t>Travel</a></dl>",
        f"{PAGE}<div class=sidebar><p>Ask these teams first:<ul>{LINKS}</ul></div>",
        f"{PAGE}<nav><a href=//a.example>Parking</a><a href=//b.example>Taxis</a></nav>",
        f"{PAGE}<aside><a href=//a.example>Parking</a><a href=//b.example>Taxis</a></aside>",
        f"<h1>Links for 2026</h1><nav><ul>{LINKS}</ul></nav>",
        f"{PAGE}<ul class=menu>{LINKS}</ul>",
        f"{PAGE}<ul class=helpful-links>{LINKS}</ul>",
        f"{PAGE}<div class=feedback><ul><li>Parking<li>Food</ul><button>Print</button></div>",
        f"{PAGE}<ul class=nav><li><a href=/a>Permits and passes</a> Parking</ul>",
        f"{PAGE}<aside><table><tr><th>A<tr><td><a href=/p>Parking</a></table></aside>",
        f"{PAGE}<aside>Powered by Parking roof panels</aside>",
        f"{PAGE}<p>The code is <b>this</b></p><button class=copy>Parking20</button>",
        "<title>Acme | Parking</title><header><h1>Parking</h1></header><main>Level B</main>",
        f"<article>{PAGE}</article><h2>Forms</h2><ul>{LINKS}</ul>",
        f"<div class=banner><a href=/s>Parking closed today</a></div>{PAGE}",
        f"{PAGE}<ul role=menu><li>Parking<li>Food</ul>",
        f"{PAGE}<div class=sidebar><button>Is Parking free?</button></div><div>Yes</div>",
        f"{PAGE}<div class=cookie-notice><p>Parking sets one.</p><button>Settings</button></div>",
        "<nav><a href=/>Home</a><h1>Never closed</h1><ul><li>Parking</ul>",
    ],
)
def test_content_that_looks_like_a_menu_stays(markup):
    assert "Parking" in read(markup).text


@pytest.mark.parametrize(
    ("markup", "title", "opening"),
    [
        ("<title>Leave - Acme</title><h1>Time off</h1>", "Leave", "# Time off"),
        ("<title>Acme | Leave</title><h1>Leave</h1>", "Leave", "# Leave"),
        ("<title>Leave - 2026 | Acme</title><h1>Leave - 2026</h1>", "Leave - 2026", "# Leave"),
        (
            "<title>Leave · Acme</title><meta property=og:site_name content=Acme>A",
            "Leave",
            "# Leave\n",
        ),
        ("<title>Rates - Bonn</title><nav><a href=/>Bonn</a></nav>A", "Rates", "# Rates - Bonn"),
        ("<title>Rates - 2026</title><p>Text", "Rates", "# Rates - 2026\n"),
        ("<title>Untitled document</title><h2><b>Leave</b></h2>", "Leave", "## Leave"),
        ("<title>Setup</title><pre># a comment</pre>", "Setup", "# Setup\n\n```"),
        ("<p>Text", "", "Text"),
    ],
)
def test_title(markup, title, opening):
    page = read(markup)
    assert page.title == title
    assert page.text.startswith(opening)


@pytest.mark.parametrize(
    ("link", "url"),
    [
        ("https://help.example.com/leave/#top", "https://help.example.com/leave/"),
        *((link, "") for link in ("/leave/", "javascript:alert(1)", "https://a:b@example.com/")),
    ],
)
def test_url(link, url):
    assert read(f"<link rel=canonical href='{link}'><p>Text").url == url


def test_anchors_are_the_ids_that_the_page_has():
    page = read(
        "<title>T</title><p>10<sup>6</sup><h2 id=a>A<a href=#a>¶</a></h2><h2>None</h2>"
        "<section id=b><span id=x></span><h2>B</h2></section><a name=c></a><h2>C</h2>"
        "<h2><a id=d></a>D</h2><h2 id=empty></h2><h2 id=unseen hidden>SECRET</h2>"
    )
    found = {name: page.text[start:].partition("\n")[0] for start, name in page.anchors}
    assert found == {"a": "## A", "b": "## B", "c": "## C", "d": "## D"}


@pytest.mark.parametrize(
    "markup",
    [
        "<meta http-equiv=refresh content='0; url=/new'><h1>Redirecting</h1><a href=/new>Go</a>",
        f"<title>Tags</title><nav><ul>{LINKS}</ul></nav><main></main>",
    ],
)
def test_a_page_that_only_leads_elsewhere_has_no_text(markup):
    assert read(markup) == Conversion(reason=ONLY_LINKS)


def test_a_vast_page_is_refused_before_it_is_parsed():
    with pytest.raises(Unreadable, match="2,000,001 elements"):
        read("<ul>" + "<li>a" * 2_000_000)


TAGS = [
    "p",
    "div",
    "ul",
    "ol",
    "li",
    "table",
    "tr",
    "td",
    "th",
    "h2",
    "b",
    "i",
    "s",
    "sup",
    "sub",
    "pre",
    "code",
    "a",
    "blockquote",
    "dl",
    "dd",
    "span",
    "br",
]


@pytest.mark.parametrize("seed", range(5))
def test_any_nesting_keeps_each_word_once(seed):
    chance = random.Random(seed)
    for _ in range(60):
        words = [f"w{n}w" for n in range(30)]
        markup = "".join(
            f"<{chance.choice(['', '', '/'])}{chance.choice(TAGS)} id=i{word}>{word} "
            for word in words
        )
        page = read(markup)
        assert sorted(re.findall(r"w\d+w", page.text)) == sorted(words), markup
        assert not re.search("[\ufdd0-\ufdef]", page.text), markup
        assert all(page.text.startswith("## ", start) for start, _ in page.anchors), markup


@pytest.mark.parametrize("opening", ["<div>", "<ul><li>", "<table><tr><td>", "<nav><b>", "<ol>"])
def test_deep_nesting_loses_no_text(opening):
    assert "It is 25 days." in read(opening * 600 + "It is 25 days.").text
