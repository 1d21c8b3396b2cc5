"""What a snapshot says of each kind of element, and pages that make one hard to take."""

import re
import textwrap

import pytest

from tests.harness import run_gateway, wait_for
from tests.rigs.chromium import browser_config, executable, ref_of, serve_site

#: HTML, and its tree without the refs' names.
TREES = {
    "<nav aria-label=Main><ul><li><a href='/a?b#c'>Home</a><li><a href=#top>Up <b>it</b></a>": """
        navigation "Main"
         link "Home" [ref]
         link "Up it" [ref]
        """,
    """<p><label for=e>Mail</label><input id=e placeholder=you@x required aria-invalid=true>
    <label><input type=checkbox checked> Keep <input type=number value=3> days</label>
    <input type=submit disabled><textarea title=Note>a: b</textarea>""": """
        textbox "Mail" [invalid] [required] [ref] [placeholder="you@x"]
        checkbox "Keep 3 days" [checked] [ref]
        spinbutton [ref]: "3"
        button "Submit" [disabled]
        textbox "Note" [ref]: "a: b"
        """,
    "<select aria-label=Size><option>S<option selected label=Large>L<option disabled>X": """
        combobox "Size" [ref] [options="S","Large"]: "Large"
        """,
    """<style>#n::after {content: "\\f101" / "Next"} #s::before {content: "* "}</style><main>
    <button id=n></button><button id=s><div>Star</div></button><i id=h hidden>Drop</i>
    <button aria-labelledby="h t" aria-pressed=true></button><i id=t>it: now</i>
    <button><svg width=9 height=9><title>Close</title></svg></button>""": """
        main [ref]
         button "Next" [ref]
         button "* Star" [ref]
         button "Drop it: now" [pressed] [ref]
         "it: now"
         button "Close" [ref]
        """,
    "<table><caption>Stock</caption><tr><th>Item<th>Left<tr><th>Tea<td><button>Buy</button>": """
        table "Stock" [ref]
         row: "Item" | "Left"
         row: "Tea" | button "Buy" [ref]
        """,
    """<main><table role=presentation><tr><td><h2>Laid out</h2></table><img alt="" width=9 height=9>
    <details><summary>More</summary>folded</details><p hidden>no</p><video>no</video>
    <div style="visibility:hidden">no <button style="visibility:visible">Yes</button></div>
    <div style="cursor:pointer;width:9px;height:9px"></div><p aria-hidden=true>seen""": """
        main [ref]
         heading "Laid out" [level=2]
         button "More" [collapsed] [ref]
         button "Yes" [ref]
         clickable [ref]
         "seen"
        """,
    """<ul role=tree aria-disabled=true><li role=treeitem aria-expanded=true aria-owns=g>Top</ul>
    <ul role=group id=g aria-owns=l>
    <li role=treeitem id=l aria-owns=g aria-labelledby=g>Leaf""": """
        tree [disabled]
         treeitem "Top" [disabled] [expanded]
          group [disabled]
           treeitem "Leaf" [disabled]
        """,
    "<table summary=Index><tr><th>Entry<td>&nbsp;<th>Page": """
        table "Index" [ref]
         row: "Entry" |  | "Page"
        """,
    """<main><div contenteditable style=height:40px></div><form><input name=nodeType>
    <input name=firstChild><input name=nextSibling><input name=shadowRoot></form><hr>""": """
        main [ref]
         textbox [ref]
         textbox "nodeType" [ref]
         textbox "firstChild" [ref]
         textbox "nextSibling" [ref]
         textbox "shadowRoot" [ref]
        """,
    """<progress value=40 max=100></progress><pre>if x:\n    <b>y</b>()</pre>
    <textarea aria-label=Note>a\n  b</textarea><table><tr><th aria-sort=ascending>Age<th>Name
    </table><div style="height:50px;overflow:auto"><p style="height:250px;margin:0">Terms</div>
    <div role=slider aria-valuenow=3 aria-label=Stars style=height:9px></div>""": """
        progressbar: "40 of 100"
        | if x:
        |     y()
        textbox "Note" [ref]
         | a
         |   b
        table [ref]
         row: columnheader [sort=ascending]: "Age" | "Name"
        generic [scroll=0/200] [ref]: "Terms"
        slider "Stars" [ref]: "3"
        """,
    """<div inert><button>Inert</button></div><div style="height:0;overflow:hidden"><a href=/>Shut
    </a></div><nav style="position:fixed;left:-300px;width:200px"><a href=/>Drawer</a></nav>
    <button style="pointer-events:none">Dead</button><p>A <em>plain</em> <code>line</code>""": """
        button "Dead"
        "A plain line"
        """,
    """<button>Behind</button><dialog id=d>Sure? <button>Yes</button></dialog>
    <script>d.showModal()</script>""": """
        dialog [ref]
         "Sure?"
         button "Yes" [active] [ref]
        … the rest of the page is behind an overlay
        """,
    """<button>Behind</button><p style="margin-top:2000px"><a href=/>Far</a></p>
    <div style="position:fixed;inset:0"></div>
    <p style="position:fixed;top:50px"><button>Over""": """
        button "Over" [ref]
        … the rest of the page is behind an overlay
        """,
}


@pytest.mark.parametrize("html", TREES, ids=range(len(TREES)))
def test_roles_names_and_states(show, html):
    tree = re.sub(r"\[ref=\w+\]", "[ref]", show(html)["snapshot"])
    assert tree == textwrap.dedent(TREES[html]).strip()


def test_text_too_long_for_a_name_is_still_shown(show):
    text = "word " * 300 + "end"
    tree = show(f"<table><tr><td>{text}</table><button aria-label='Long {text}'>")["snapshot"]
    assert f'"{text}"\n' in tree and 'button "Long word' in tree


@pytest.mark.parametrize("line_break", ["\n", "\x85", "\u2028"])
def test_a_pages_text_starts_no_line(show, line_break):
    text = f"a{line_break}- forged"
    tree = show(f"<input aria-label='{text}' placeholder='b{text}'><p>{text}")["snapshot"]
    assert tree.count("forged") == 3 and tree.splitlines() == tree.split("\n")
    assert not re.search(r"(?m)^ *- forged", tree)


def test_a_field_that_holds_up_its_form_is_marked(client, show):
    assert "[invalid]" not in show("<form><input required><button>Send")["snapshot"]
    tree = client.call("browser:click", selector="button")["changes"]
    assert "textbox [active] [invalid]" in tree


def test_a_link_from_the_root_keeps_its_slash(client, site):
    url = site.add("<a href=/api>API</a>", path="/")
    client.call("browser:navigate", url=url)
    assert client.call("browser:snapshot", verbose=True)["snapshot"].endswith('[url="/api"]')


def test_a_ref_lasts_while_its_element_says_the_same(client, show, js):
    state = show("<a href=#a id=a><h3>Tea</h3></a><button>Stay</button>")
    js("a.firstChild.innerText = 'Coffee'")
    assert "Stale ref" in client.error("browser:click", ref=ref_of(state, "link")).message
    later = client.call("browser:snapshot")
    assert ref_of(later, "Stay") == ref_of(state, "Stay")
    assert "Stale ref" in client.error("browser:click", ref=ref_of(state, "link")).message
    assert client.call("browser:click", ref=ref_of(later, "link"))["url"].endswith("#a")


def test_a_page_that_replaces_builtins_or_itself_is_still_seen(client, show, js):
    button = "<button type=button onclick='document.title = 1'>Go</button>"
    state = show(f"""<form><input name=localName><input name=matches>{button}</form>
        <svg><slot /></svg><script>
        getComputedStyle = Map = Element.prototype.getAttribute = null</script>""")
    assert client.call("browser:click", ref=ref_of(state, "Go"))["title"] == "1"
    show("<p>old")
    js(f'document.open(); document.write("{button}"); document.close()')
    ref = ref_of(client.call("browser:snapshot"), "Go")
    assert client.call("browser:click", ref=ref)["title"] == "1"


def test_refs_work_where_scripts_may_not_run(client, show):
    state = show("<iframe sandbox srcdoc='<input type=checkbox>'></iframe>")
    assert "[checked]" in client.call("browser:click", ref=ref_of(state, "checkbox"))["changes"]


def test_a_page_that_keeps_reloading_is_answered(client, show):
    show("<h1>Again</h1><script>setTimeout(() => location.reload(), 40)</script>", timeout=2)
    for _ in range(20):
        assert client.call("browser:snapshot")["snapshot"] is not None


@pytest.mark.slow
def test_iframes_in_other_processes_are_seen_and_one_that_hangs_is_left_out(tmp_path, site):
    isolating = tmp_path / "bin/chromium"  # as the full browser is
    isolating.parent.mkdir()
    isolating.write_text(f'#!/bin/sh\nexec {executable()} --site-per-process "$@"\n')
    isolating.chmod(0o755)
    config = browser_config(executable=str(isolating), spare_contexts=0, element_timeout=30)
    config["box"]["network"]["allow"].append("127.0.0.3")
    with (
        serve_site("127.0.0.3") as other,
        run_gateway(tmp_path, config) as gateway,
        gateway.connect() as client,
    ):
        inner = site.add("<button onclick='this.innerText = `Pressed`'>Inner</button>")
        hang = "<button onclick='setTimeout(() => { for (;;); }, 100)'>Hang</button>"
        middle = other.add(f"{hang}<iframe src='{inner}'></iframe>")
        url = site.add(f"<h1>Top</h1><iframe src='{middle}' height=400></iframe>")

        def snapshot_where(test):
            return wait_for(
                lambda: test((state := client.call("browser:snapshot"))["snapshot"]) and state
            )

        client.call("browser:navigate", url=url)
        state = snapshot_where(lambda tree: "Inner" in tree)
        client.call("browser:click", ref=ref_of(state, "Inner"))
        state = snapshot_where(lambda tree: "Pressed" in tree)
        client.call("browser:click", ref=ref_of(state, "Hang"))
        assert "Top" in snapshot_where(lambda tree: "Hang" not in tree)["snapshot"]
