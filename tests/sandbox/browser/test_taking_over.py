"""What a guest enters in the browser, as the session's other watchers see it."""

import json


def test_neither_an_answer_to_a_prompt_nor_an_error_gives_it_away(gateway, client, show):
    show("""<button onclick="prompt('Password')">Sign in</button>""")
    client.call("browser:click", selector="button")
    watch = client.start("session:watch")
    session = client.next_event(watch)["data"]["session"]
    with gateway.connect(f"session={session}") as guest:
        guest.call("browser:dialog", text="hunter2")
        refusal = guest.error("browser:press", key="hunter2")
    assert "hunter2" in refusal.message
    seen = [client.next_event(watch) for _ in range(4)]
    assert seen[-1]["data"]["frame"]["error"]["code"] == refusal.code
    assert "hunter2" not in json.dumps(seen)


def click(x, y):
    press = {"type": "button", "down": True}
    return [{"type": "move", "x": x, "y": y}, press, press | {"down": False}]


def test_a_person_acts_while_the_agent_waits_and_leaves_it_the_events(gateway, client, show):
    show("""<body style="margin: 0"><input style="height: 50px"
      onchange="alert('Hello'); document.body.append('Welcome, ' + value)">""")
    waiting = client.start("browser:wait", text="Welcome, Ada")
    with gateway.connect(f"session={client.call('session:info')['id']}") as guest:
        typing = [{"type": "type", "text": "Ada"}, {"type": "key", "key": "Enter"}]
        guest.call("browser:input", inputs=[*click(20, 20), *typing])
        assert [event["message"] for event in client.finish(waiting)["events"]] == ["Hello"]
        guest.call("browser:input", inputs=[{"type": "switch"}])
    assert [event["type"] for event in client.call("browser:snapshot")["events"]] == ["tab_opened"]


def test_a_list_in_a_frame_is_described_and_picked_from(client, show, js):
    show("""<body style="margin: 0"><iframe style="border: 0" srcdoc="<body style='margin: 0'>
      <select onchange='top.chosen = value'><option>a<option disabled>b<option>c"></iframe>""")
    picker = client.call("browser:input", inputs=click(10, 10))["picker"]
    assert [(o["label"], o["disabled"]) for o in picker["options"]] == [
        ("a", False),
        ("b", True),
        ("c", False),
    ]
    picker = client.call("browser:input", inputs=[{"type": "pick", "value": "2"}])["picker"]
    assert (js("chosen"), picker["value"], picker["open"]) == ("c", "2", False)
    assert client.call("browser:input", inputs=click(600, 600)) == {"picker": None}
    refusal = client.error("browser:input", inputs=[{"type": "pick", "value": "0"}])
    assert "no longer has the focus" in refusal.message


def test_a_wait_follows_a_login_through_pages_and_tabs(gateway, client, show, site):
    show("Please sign in")
    waiting = client.start("browser:wait", text="Welcome")
    steps = [
        {"type": "navigate", "url": site.add("Your password?")},
        {"type": "switch"},
        {"type": "navigate", "url": site.add("Welcome")},
    ]
    with gateway.connect(f"session={client.call('session:info')['id']}") as guest:
        guest.call("browser:input", inputs=steps)
    assert "tab_opened" in [event["type"] for event in client.finish(waiting)["events"]]
