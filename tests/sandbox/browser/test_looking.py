"""Snapshots, refs, text, pictures, scripts and logs."""

import base64
import io
import json
import threading
import time

import anyio
import PIL.Image
import pytest

from sandbox.content.documents import Options, read_document
from tests.harness import wait_for
from tests.rigs.chromium import ref_of, serve_site

SHADOW = """<div id=host><i>slotted</i></div><script>host.attachShadow({mode: 'open'}).innerHTML =
    `<button onclick="document.title = 'shadow'">Inner</button><slot></slot>`</script>"""


def picture(image):
    decoded = PIL.Image.open(io.BytesIO(base64.b64decode(image["data"])))
    assert decoded.size == (image["width"], image["height"])
    assert decoded.get_format_mimetype() == image["mime"]
    return decoded.convert("RGB")


def test_a_new_browser_is_blank(client):
    state = client.call("browser:snapshot")
    assert (state["url"], state["snapshot"], state["events"]) == ("about:blank", "", [])


def test_snapshots_reach_into_iframes_and_shadow_roots(client, show):
    with serve_site() as elsewhere:
        frame = elsewhere.add("<button onclick='this.innerText = `Pressed`'>Framed</button>")
        state = show(f"{SHADOW}<iframe src='{frame}'></iframe>")
        assert client.call("browser:click", ref=ref_of(state, "Inner"))["title"] == "shadow"
        assert "Pressed" in client.call("browser:click", ref=ref_of(state, "Framed"))["changes"]


def test_an_iframe_that_never_loads_holds_up_no_snapshot(site, show):
    lazy = f"<iframe loading=lazy src='{site.add('<h2>Far below</h2>')}'></iframe>"
    snapshot = show(f"<h1 style='height:30000px'>Top</h1><input value=kept>{lazy}")["snapshot"]
    assert "Top" in snapshot and "kept" in snapshot and "Far below" not in snapshot


@pytest.mark.parametrize("password", ["hunter2", 'hunter: "it\'s" \\ #  é'])
def test_passwords_are_hidden(client, show, js, password):
    show("""<table><tr><td>Key: <input type=password placeholder=p aria-label="a: b"></table>
        <a href=#>Or <input type=password></a><input type=password style="pointer-events:none">
        <div id=host></div><iframe srcdoc="<input type=password>"></iframe>
        <input value="a: visible  one"><textarea>two\nlines</textarea>
        <input type=password role=combobox>
        <script>host.attachShadow({mode: 'open'}).innerHTML = '<input type=password>'</script>""")
    js(f"""for (const root of [document, host.shadowRoot, frames[0].document])
        for (const field of root.querySelectorAll('[type=password]'))
          field.value = {json.dumps(password)}""")
    snapshot = client.call("browser:snapshot")["snapshot"]
    assert "hunter" not in snapshot + client.call("browser:read")["content"]
    assert snapshot.count(": [hidden]") >= 6
    assert "a: visible one" in snapshot and "| two\n | lines" in snapshot


def test_passwords_stay_out_of_other_elements_names_and_out_of_errors(client, show):
    state = show("""<label><input type=checkbox> Use <input type=password value=hunter1></label>
        <button aria-labelledby=key></button><input type=password id=key value='hunter"2'>
        <label>Own <input type=password value=admin></label><a href=/>admin</a>""")
    assert "hunter" not in state["snapshot"] and 'link "admin"' in state["snapshot"]
    message = client.error("browser:click", selector="input").message
    assert "hunter" not in message and "4 elements" in message
    client.call("browser:click", selector="input >> nth=0")


def test_a_ref_means_its_own_element_or_is_stale(client, site, show, js):
    def is_stale(ref):
        return "Stale ref" in client.error("browser:click", ref=ref).message

    button = "<button onclick='top.document.title = this.innerText'>{}</button>".format
    html = f"{button('A')}{button('B')}<iframe src='{site.add(button('C'))}'></iframe>"
    state = show(html)
    a, b, c = (ref_of(state, f'button "{name}"') for name in "ABC")
    js("document.querySelector('button').remove(); document.body.prepend(new Image(9, 9))")
    assert client.call("browser:click", ref=b)["title"] == "B"
    assert is_stale(a) and is_stale("e999") and is_stale("f77e1")

    js("document.body.append(document.createElement('iframe')); frames[1].location = '/'")
    client.call("browser:wait", text="none")
    assert client.call("browser:click", ref=c)["title"] == "C"
    js(f"frames[0].location = '{site.add(button('Delete'))}'")
    assert "Delete" in client.call("browser:wait", text="Delete")["changes"]
    assert is_stale(c)
    show(html)
    assert is_stale(b)


def test_a_long_page_comes_in_parts(client, show):
    html = "".join(f"<p><a href=/{n}>Link number {n}.</a></p>" for n in range(2000))
    state = show(html, snapshot=True)
    parts = [state["snapshot"]]
    while state["truncated"]:
        state = client.call("browser:snapshot", offset=state["next_offset"])
        parts.append(state["snapshot"])
    assert len(parts) > 2 and max(map(len, parts)) <= 30_000
    assert "".join(parts).count("Link number") == 2000
    state = client.call("browser:click", ref=ref_of(state, "Link number 1999."))
    assert state["url"].endswith("/1999")
    client.call("browser:back", snapshot=False)
    assert "offset 0" in client.error("browser:snapshot", offset=9).message
    first = client.call("browser:read")
    assert first["truncated"] and first["content"].startswith("[Link number 0.]")
    assert "Link" in client.call("browser:read", offset=first["next_offset"])["content"]


def test_reading_gives_what_is_shown_as_markdown(client, site, show):
    show(f"""<title>T</title><h1>Head</h1><a href=/next>more</a><p hidden>secret</p>{SHADOW}
        <iframe srcdoc="<h2>Framed</h2>"></iframe>""")
    page = client.call("browser:read")
    for text in ("# Head", f"[more]({site.origin}/next)", "Inner", "*slotted*", "## Framed"):
        assert text in page["content"]
    assert page["title"] == "T" and "secret" not in page["content"]


def test_reading_gives_what_a_person_sees_and_no_more(client, show):
    show("""<p style=visibility:hidden>ghost <b style=visibility:visible>peeks</b></p>
        <details><summary>More</summary>folded <p>away</details>
        <form><input id=n><input type=checkbox checked> Gift <select><option>S<option selected>XL
        </select><textarea id=t>old</textarea></form><script>n.value = 'Ada'; t.value = 'a\\n  b'
        </script><pre>if x:\n    y()</pre><div style=white-space:pre>for z:\n    w()</div>""")
    content = client.call("browser:read")["content"]
    for text in "peeks", "More", "Ada ☑ Gift XL", "a\n  b", "if x:\n    y()", "for z:\n    w()":
        assert text in content
    assert not any(text in content for text in ("ghost", "folded", "away", "old"))


def test_a_screenshot_can_be_marked_with_refs_and_the_page_keeps_no_trace(client, show, js):
    show("""<dialog id=d style="margin:100px;padding:0;border:0"><button
        style="display:block;width:99px;height:50px"></button></dialog><script>d.showModal()</script>""")
    html, mark = js("document.documentElement.outerHTML"), (0xD0, 0, 0x70)
    marked = picture(client.call("browser:screenshot", marks=True))
    assert marked.getpixel((150, 99)) == mark
    assert marked.getpixel((100, 88)) == mark  # the label
    assert picture(client.call("browser:screenshot")).getpixel((150, 99)) != mark
    assert js("document.documentElement.outerHTML") == html


def test_printing(client, show):
    show("<style>@media print {.web {display: none}}</style><h1>Invoice</h1><p class=web>Menu")
    assert client.call("browser:pdf", path="out/a.pdf")["path"] == "/workspace/out/a.pdf"
    content = base64.b64decode(client.sh("base64 -w0 out/a.pdf"))
    text = anyio.run(read_document, content, "pdf", Options()).text
    assert "Invoice" in text and "Menu" not in text


def test_odd_pages_are_answered(client, show, js):
    show("<body></body>")
    js(r"""document.title = document.body.innerText = 'a\ud800'; console.log('\ud800');
        let parent = document.body;
        for (let n = 0; n < 400; n++) {
          parent = parent.appendChild(document.createElement('ul')); parent.append('x') }""")
    assert client.call("browser:snapshot")["title"].startswith("a")
    assert client.call("browser:read")["content"].startswith("a")
    assert client.call("browser:console")["messages"]
    assert client.call("browser:tabs")["tabs"]


def test_screenshots(client, show):
    show("""<body style="margin:0;background:#00f"><div style="height:2000px"></div>
        <div id=red style="width:50px;height:40px;background:#f00"></div>""")
    viewport = picture(client.call("browser:screenshot"))
    assert viewport.size == (1280, 720) and viewport.getpixel((5, 5)) == (0, 0, 255)
    whole = picture(client.call("browser:screenshot", full_page=True))
    assert whole.size == (1280, 2040) and whole.getpixel((5, 2020)) == (255, 0, 0)
    element = picture(client.call("browser:screenshot", selector="#red"))
    assert element.getcolors() == [(50 * 40, (255, 0, 0))]
    assert picture(client.call("browser:screenshot")).getpixel((5, 700)) == (255, 0, 0)
    assert client.call("browser:screenshot", format="jpeg")["mime"] == "image/jpeg"


def test_a_screenshot_shows_the_latest_change(client, show, js):
    show("<body>")
    for red in range(15):
        js(f"document.body.style.background = 'rgb({red}, 0, 0)'")
        assert picture(client.call("browser:screenshot")).getpixel((600, 600)) == (red, 0, 0)


def test_a_screenshot_too_large_for_a_frame_is_encoded_anew(client, show):
    show("""<canvas id=c width=1280 height=720></canvas><script>
        const noise = new ImageData(1280, 720);
        noise.data.forEach((_, i) => noise.data[i] = Math.random() * 256);
        c.getContext('2d').putImageData(noise, 0, 0)</script>""")
    image = client.call("browser:screenshot")
    assert image["mime"] == "image/jpeg" and picture(image).size == (1280, 720)


def test_viewport_and_locale_are_options(client, show, js):
    options = {"viewport": {"width": 400, "height": 300}, "locale": "de-DE"}
    client.call("session:open", resource="browser", options=options)
    show("hallo")
    assert js("[innerWidth, navigator.language, 1.5.toLocaleString()]") == [400, "de-DE", "1,5"]
    assert picture(client.call("browser:screenshot")).size == (400, 300)


def test_evaluate(client, site, js):
    strict = {"Content-Security-Policy": "default-src 'none'"}
    client.call("browser:navigate", url=site.add("<b>x</b>", headers=strict))
    for code, value in {
        "1 + 1": 2,
        "const a = 2; a * 3": 6,
        "{a: 1}": {"a": 1},
        "() => 'called'": "called",
        "function () { return 4 }": 4,
        "(await Promise.resolve([5]))[0];": 5,
        "const a = await 1; return a + 1": 2,
        "function f() { return 7 }; f()": 7,
        "[undefined, NaN, 2n ** 64n, new Set([1])]": [None, None, str(2**64), [1]],
        "document.querySelectorAll('b')": ["<b>x</b>"],
    }.items():
        assert js(code) == value, code
    assert js("element => element.tagName", selector="b") == "B"
    for code, error, cause in [
        ("nope", -32001, "ReferenceError: nope is not defined"),
        ("1 +", -32001, "SyntaxError"),
        ("a = {}; a.a = a", -32001, "circular"),
        ("'x'.repeat(5e6)", -32004, "limit"),
    ]:
        failure = client.error("browser:evaluate", expression=code)
        assert failure.code == error and cause in failure.message


@pytest.mark.parametrize("code", ["for (;;);", "new Promise(() => {})"])
def test_evaluate_has_a_deadline_and_the_page_survives(client, show, js, code):
    show("<script>kept = 1</script>")
    assert client.error("browser:evaluate", expression=code, timeout=0.3).code == -32002
    assert js("kept") == 1


def test_console_and_network_logs(client, site, show):
    url = show("<img src=/gone.png><script>console.warn('careful', 1); boom()</script>")["url"]
    log = client.call("browser:console", clear=True)
    assert {"level": "warning", "text": "careful 1", "source": f"{url}:1"} in log["messages"]
    assert "boom is not defined" in log["errors"][0]
    assert client.call("browser:console") == {"messages": [], "errors": []}
    requests = client.call("browser:network", clear=True)["requests"]
    assert [(r["url"], r["type"], r["status"]) for r in requests] == [
        (url, "document", 200),
        (f"{site.origin}/gone.png", "image", 404),
    ]
    assert client.call("browser:network")["requests"] == []


def test_watching_follows_changes_and_tabs(client, site, show, js):
    def await_colour(channel):
        while True:
            frame = client.next_event(watch)["data"]
            colour = picture(frame).getpixel((9, 9))
            if colour[channel] > 200 and sum(colour) < 300:
                return frame

    show("<body style='background:#f00'>")
    watch = client.start("browser:watch", fps=2, quality=30)
    assert await_colour(0)["tab"] == 1
    # The last of a quick run of changes must be shown, though most are skipped.
    js("""for (const colour of ['#111', '#222', '#333', '#444', '#555', '#00ff00']) {
        document.body.style.background = colour; await new Promise(requestAnimationFrame) }""")
    await_colour(1)
    url = site.add("<body style='background:#00f'>")
    client.call("browser:new_tab", url=url)
    frame = await_colour(2)
    assert (frame["tab"], frame["url"]) == (2, url)
    with pytest.raises(TimeoutError):  # a still page sends nothing
        client.next_event(watch, timeout=1)
    client.call("call:cancel", id=watch)
    assert client.failure(watch).code == -32800


def test_watching_gives_a_small_popups_own_size(client, site, show):
    popup = site.add("<body bgcolor=red>")
    show(f"<button onclick=\"window.open('{popup}', '', 'width=400,height=300')\">")
    client.call("browser:click", selector="button")
    wait_for(lambda: client.call("browser:snapshot")["url"] == popup)
    watch = client.start("browser:watch")
    assert picture(client.next_event(watch)["data"]).size == (400, 300)


def test_watching_can_start_during_a_navigation(client, site):
    gate = threading.Event()
    url = site.add("<body bgcolor=red>", gate=gate)
    navigation = client.start("browser:navigate", url=url)
    wait_for(lambda: site.visits and url.endswith(site.visits[-1]))
    watch = client.start("browser:watch")
    gate.set()
    client.finish(navigation)
    while picture(client.next_event(watch)["data"]).getpixel((9, 9))[1] > 50:
        pass


def test_watching_keeps_to_its_rate(client, show):
    show("<script>setInterval(() => document.body.innerText = Math.random(), 5)</script><body>")
    began = time.monotonic()
    watch = client.start("browser:watch", fps=5)
    wait_for(lambda: client.call("browser:tabs") and len(client.events(watch)) >= 6)
    assert len(client.events(watch)) <= (time.monotonic() - began) * 5 + 2
