"""Actions, and what they report."""

import threading
import time

import pytest

from tests.harness import wait_for
from tests.rigs.chromium import ref_of

ATTACHMENT = {"Content-Disposition": 'attachment; filename="report.csv"'}


def events(state, type):
    return [event for event in state["events"] if event["type"] == type]


def test_a_form_is_filled_in_from_snapshots_alone(client, site, show):
    done = site.add("<title>Thanks</title><h1>Sent</h1>")
    state = show(f"""<form action="{done}"><label>Name <input name=name value=old></label>
        <select name=size aria-label=Size><option value=s>Small<option value=l>Large</select>
        <label><input type=checkbox name=gift>Gift</label><button>Send</button></form>""")
    client.call("browser:type", ref=ref_of(state, 'textbox "Name"'), text="测试 ÀÉ")
    client.call("browser:select", ref=ref_of(state, "combobox"), values="Large")
    assert "[checked]" in client.call("browser:click", ref=ref_of(state, "checkbox"))["changes"]
    state = client.call("browser:click", ref=ref_of(state, "button"))
    assert state["url"] == f"{done}?name=%E6%B5%8B%E8%AF%95+%C3%80%C3%89&size=l&gift=on"
    assert (state["title"], state["status"]) == ("Thanks", 200)
    assert 'heading "Sent"' in state["snapshot"]
    assert events(state, "navigation") == [{"type": "navigation", "tab": 1, "url": state["url"]}]


def test_a_person_takes_over_with_points_and_keys(client, site, show, js):
    done = site.add("done")
    show(f"""<form action="{done}"><input name=q style="position:fixed;left:100px;top:100px">
        </form><div style="height:5000px">""")
    assert client.call("browser:click", x=110, y=110, snapshot=False)["snapshot"] is None
    client.call("browser:type", text="wrong")
    client.call("browser:press", key="ctrl+a")
    client.call("browser:type", text="aß中")
    assert client.error("browser:press", key="Control+Nope").code == -32602
    for key in ("b", "Backspace", "é", "+", " "):
        client.call("browser:press", key=key, snapshot=False)
    assert js("document.forms[0].q.value") == "aß中é+ "
    client.call("browser:scroll", x=500, y=500, delta_y=300)
    assert js("scrollY") == 300
    client.call("browser:scroll")
    assert js("scrollY") == 930
    assert client.call("browser:press", key="Enter")["url"].startswith(f"{done}?q=a")


def test_a_date_in_the_wrong_format_is_refused_and_loses_nothing(client, show, js):
    field = ref_of(show("<input type=date id=d aria-label=Due>"), "Due")
    client.call("browser:type", ref=field, text="2027-01-02")
    assert "like 2030-12-31" in client.error("browser:type", ref=field, text="01/02/2027").message
    assert js("d.value") == "2027-01-02"


def test_history(client, show, site):
    first, second = show("<title>1</title>"), show("<title>2</title>")
    assert client.call("browser:back")["url"] == first["url"]
    assert client.call("browser:forward")["title"] == "2"
    site.add("<title>3</title>", path=second["url"].removeprefix(site.origin))
    assert client.call("browser:reload")["title"] == "3"
    assert client.call("browser:navigate", url=f"{site.origin}/nothing")["status"] == 404


def test_hover_drag_and_double_click(client, show, js):
    state = show("""<style>p {display: none} h1:hover + p {display: block}</style>
        <h1 ondblclick="document.title = 'twice'">Menu</h1><p>Opened</p>
        <div id=a draggable=true>card</div><input type=range id=r value=0
          style="position:fixed;left:0;top:300px;width:200px;margin:0">
        <div id=b ondragover="return false" ondrop="this.innerText = 'dropped'">bin</div>""")
    assert "Opened" not in state["snapshot"]
    assert "Opened" in client.call("browser:hover", ref=ref_of(state, "Menu"))["changes"]
    assert client.call("browser:click", selector="h1", count=2)["title"] == "twice"
    client.call("browser:hover", x=600, y=600)
    assert "dropped" in client.call("browser:drag", selector="#a", to_selector="#b")["changes"]
    client.call("browser:drag", x=5, y=308, to_x=400, to_y=308)
    assert js("r.value") == "100"


def test_a_click_holds_keys_and_lets_them_go(client, site, show):
    show(f"""<body style="height:3000px"><a href="{site.add("next")}">Next</a>
        <button onclick="confirm('Sure?')">Ask</button><p style="position:fixed;inset:99px"
          onclick="document.title = [event.ctrlKey, event.shiftKey].map(Number)">""")

    def held(**params):
        return client.call("browser:click", **params)["title"]

    assert held(selector="p", hold="ctrl+Shift") == "1,1"
    assert held(x=300, y=300, hold="shift") == "0,1"
    assert client.call("browser:click", selector="button", hold="ctrl+shift")["dialog"]
    client.call("browser:dialog")
    assert client.error("browser:press", key="ctrl+nothing").code == -32602
    assert held(selector="p") == "0,0"
    assert "`hold` takes" in client.error("browser:click", selector="p", hold="a").message
    client.call("browser:press", key="page_down")
    wait_for(lambda: client.call("browser:evaluate", expression="scrollY")["value"])
    assert events(client.call("browser:click", selector="a", hold="Control"), "tab_opened")


def test_a_click_waits_for_its_element_to_be_uncovered(client, show):
    show("""<button onclick="document.title = 'hit'">Go</button><div id=veil
        style="position:fixed;inset:0" onmousedown="document.title = 'veil'"></div>
        <script>setTimeout(() => veil.remove(), 700)</script>""")
    assert client.call("browser:click", selector="button")["title"] == "hit"


def test_a_click_waits_for_the_request_that_it_caused(client, site, show, js):
    show("""<button onclick="fetch(path).then(r => r.text()).then(t => document.title = t)">""")

    def click_sees_the_answer():
        gate, title = threading.Event(), f"fetched {len(site.pages)}"
        data = site.add(title, gate=gate)
        js(f"window.path = '{data}'")
        click = client.start("browser:click", selector="button")
        wait_for(lambda: data.endswith(site.visits[-1]))
        time.sleep(0.2)  # a slow server: a click that doesn't wait has returned by now
        gate.set()
        return client.finish(click)["title"] == title

    # On a busy machine a click may rightly give up waiting, but not most of the time.
    assert sum(click_sees_the_answer() for _ in range(5)) >= 3


def test_waiting_for_text_and_selectors(client, show):
    show("""<p id=p>Loading</p><iframe></iframe><script>setTimeout(() => {
        p.remove(); frames[0].document.body.innerText = 'Ready' }, 600)</script>""")
    assert "Ready" in client.call("browser:wait", text="ready", snapshot=True)["snapshot"]
    client.call("browser:wait", selector="#p", gone=True)
    failure = client.error("browser:wait", text="Never", timeout=0.2)
    assert (failure.code, failure.message) == (-32002, "'Never' did not appear in 0.2 s.")


def test_waiting_outlasts_navigations_and_follows_the_active_tab(client, site, show):
    popup = site.add("Welcome")
    second = site.add(f"<script>setTimeout(() => open('{popup}'), 600)</script>")
    show(f"<script>setTimeout(() => location = '{second}', 600)</script>")
    assert client.call("browser:wait", text="Welcome")["url"] == popup
    assert client.error("browser:wait", selector="p[").code == -32602


def test_an_alert_while_loading_is_reported(show):
    state = show("<script>alert('hello')</script><h1>After</h1>")
    assert [(e["kind"], e["message"]) for e in events(state, "dialog")] == [("alert", "hello")]
    assert "After" in state["snapshot"]


def test_confirm_and_prompt_wait_for_an_answer(client, show):
    show("""<button onclick="document.title = [confirm('Sure?'), prompt('Name', 'x')]">""")
    state = client.call("browser:click", selector="button")
    assert state["dialog"] == {"kind": "confirm", "message": "Sure?", "default_text": ""}
    assert client.call("browser:snapshot")["dialog"] == state["dialog"]
    assert "browser:dialog" in client.error("browser:click", selector="button").message
    assert client.call("browser:dialog", accept=False)["dialog"]["kind"] == "prompt"
    state = client.call("browser:dialog", text="Ada")
    assert state["title"] == "false,Ada" and "dialog" not in state
    assert "No dialog" in client.error("browser:dialog").message


@pytest.mark.parametrize("script", ["confirm(1)", "for (;;) alert(1)", "for (;;) confirm(1)"])
def test_a_page_that_keeps_asking_can_be_left(show, script):
    assert "dialog" in show(f"<script>{script}</script>")
    state = show("<h1>Free</h1>")
    assert "dialog" not in state and "Free" in state["snapshot"]


def test_a_blank_target_opens_a_tab(client, site, show):
    other = site.add("<title>Other</title><button onclick='window.close()'>Bye</button>")
    first = show(f"<title>First</title><a target=_blank href='{other}'>Open</a>")
    state = client.call("browser:click", ref=ref_of(first, "Open"))
    assert events(state, "tab_opened") == [{"type": "tab_opened", "tab": 2, "url": other}]
    assert client.call("browser:tabs")["tabs"] == [
        {"id": 1, "url": first["url"], "title": "First", "active": False},
        {"id": 2, "url": other, "title": "Other", "active": True},
    ]
    assert "from tab 1" in client.error("browser:click", ref=ref_of(first, "Open")).message
    client.call("browser:click", ref=ref_of(state, "Bye"))
    wait_for(lambda: client.call("browser:snapshot")["title"] == "First")


def test_tabs_are_opened_switched_and_closed(client, site, show):
    show("<title>One</title>")
    assert client.call("browser:new_tab", url=site.add("<title>Two</title>"))["tab"] == 2
    assert client.call("browser:switch_tab", tab=1)["title"] == "One"
    assert "The tabs are 1, 2" in client.error("browser:switch_tab", tab=9).message
    assert client.call("browser:close_tab")["title"] == "Two"
    assert client.call("browser:close_tab")["url"] == "about:blank"


def test_downloads_land_in_the_workspace(client, site, show):
    file = site.add(b"a,b\n" * 200_000, headers=ATTACHMENT)
    show(f"""<a id=a href="{file}">1</a> <a id=b href="{file}" target=_blank>2</a>
        <a id=c href="data:,made" download="../../.bashrc"><b>3</b></a>""")
    states = [client.call("browser:click", selector=link) for link in ("#a", "#b", "#c b")]
    states.append(client.call("browser:navigate", url=file))
    paths = [events(state, "download")[0]["path"] for state in states]
    assert all(path.rpartition("/")[0] == "/workspace/downloads" for path in paths)
    assert paths[0] == "/workspace/downloads/report.csv" and len(set(paths)) == 4
    assert client.sh(f"wc -l < {paths[3]}; cat '{paths[2]}'") == "200000\nmade"
    assert [entry["path"] for entry in client.call("browser:downloads")["downloads"]] == paths


def test_uploads_come_from_the_workspace(client, show, js):
    client.sh("echo one > a.txt; echo two > b.txt")
    show("<input type=file id=f multiple hidden><button onclick='f.click()'>Attach</button>")
    chosen = "Promise.all([...f.files].map(async file => `${file.name} ${await file.text()}`))"
    client.call("browser:upload", selector="#f", paths=["a.txt", "b.txt"])
    assert js(chosen) == ["a.txt one\n", "b.txt two\n"]
    client.call("browser:upload", selector="button", paths=["b.txt"])
    assert js(chosen) == ["b.txt two\n"]
    assert "No file chooser" in client.error("browser:upload", paths=["a.txt"]).message
    assert events(client.call("browser:click", selector="button"), "file_chooser")
    client.call("browser:upload", paths=["a.txt"])
    assert js(chosen) == ["a.txt one\n"]
    assert "No such file" in client.error("browser:upload", selector="#f", paths=["c"]).message


def test_a_large_upload_arrives_whole(client, js):
    client.sh("head -c 20000001 /dev/urandom > big; touch empty; echo end > c.txt")
    client.sh("truncate -s 50M full")
    client.sh("echo '<input type=file id=f multiple><input type=file id=g>' >u.html")
    client.call("browser:navigate", url="u.html")
    client.call("browser:upload", selector="#f", paths=["big", "empty", "c.txt"])
    digests = js("""Promise.all([...f.files].map(async file =>
        [...new Uint8Array(await crypto.subtle.digest('SHA-256', await file.arrayBuffer()))]))""")
    expected = client.sh("sha256sum big empty c.txt").split()[::2]
    assert [bytes(digest).hex() for digest in digests] == expected
    assert "one file" in client.error("browser:upload", selector="#g", paths=["c.txt"] * 2).message
    for paths in (["full", "c.txt"], ["c.txt", "full"]):
        assert "50 MiB" in client.error("browser:upload", selector="#f", paths=paths).message


def test_state_carries_a_login_to_another_session(gateway, client, show, js):
    url = show("<script>document.cookie ||= 'id=7'</script>")["url"]
    js("localStorage.theme = 'dark'; document.cookie = 'id=8'")
    state = client.call("browser:export_state")["state"]
    assert client.call("browser:export_state", path="s.json") == {"path": "/workspace/s.json"}
    look = "[document.cookie, localStorage.theme]"
    assert client.error("browser:import_state", state={"cookies": [{"name": "x"}]})
    assert js(look) == ["id=8", "dark"]
    assert client.error("browser:import_state", state={"origins": [{"origin": "nonsense"}]})
    wait_for(lambda: js(look) == ["id=8", "dark"])
    client.call("browser:import_state", state={})
    wait_for(lambda: js(look) == ["", None])  # an open page is told a moment later
    js("localStorage.since = 1")
    assert "since" in str(client.call("browser:export_state")["state"])
    client.sh(r"sed -i '1s/^/\xef\xbb\xbf/' s.json")
    assert client.call("browser:import_state", path="s.json") == {"cookies": 1, "origins": 1}
    with gateway.connect() as other:
        other.call("browser:import_state", state=state)
        assert other.call("browser:navigate", url=url)["tab"] == 1
        assert other.call("browser:evaluate", expression=look)["value"] == ["id=8", "dark"]


def test_bad_targets_are_explained(client, show):
    show("<p>a</p><p>b</p>")
    for params, cause in [
        ({}, "Pass `ref` or `selector`"),
        ({"x": 1}, "both `x` and `y`"),
        ({"x": 5000, "y": 1}, "outside the viewport"),
        ({"ref": "e1", "selector": "p"}, "one way"),
        ({"ref": "Submit"}, "is no ref"),
        ({"selector": "p["}, "p["),
        ({"selector": "p"}, "2 elements"),
    ]:
        failure = client.error("browser:click", **params)
        assert failure.code == -32602 and cause in failure.message
