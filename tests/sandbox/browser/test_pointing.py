"""That all which a person can use has a ref, that actions reach it, and how long they wait."""

import pytest

from tests.rigs.chromium import ref_of

HIT = "document.title = 'hit'"
MISS = "event.stopPropagation(); event.preventDefault(); document.title = 'miss'"
LISTEN = f"<script>it.addEventListener('click', () => {HIT})</script>"
BOX = "display:inline-block;width:20px;height:20px"
TICK = f'<input type=checkbox id=c onchange="{HIT}"'

#: What a snapshot calls an element, and a page on which clicking that sets the title.
CLICKABLE = {
    'clickable "Tap"': f"""<div style=height:300px>
        <div style="cursor:pointer;width:50px" onclick="{HIT}">Tap""",
    'clickable "word"': f"<p>A <span id=it>word</span> in a sentence{LISTEN}",
    'clickable "Set"': f"<div id=it>Set</div><script>it.onclick = () => {HIT}</script>",
    'clickable "icon-trash"': f'<i id=it class="icon icon-trash" style={BOX}></i>{LISTEN}',
    'clickable "star"': f"<img id=it src=/img/star.png alt='' style={BOX}>{LISTEN}",
    'button "pencil"': f'<button onclick="{HIT}"><svg style={BOX}><use href=#pencil /></svg>',
    'clickable "Two"': f"""<ul id=it><li onmousedown=0>One<li id=b>Two</ul><script>
        it.addEventListener('click', e => e.target === b && ({HIT}))</script>""",
    'checkbox "Clipped"': f'<label>{TICK} style="position:absolute;clip:rect(0 0 0 0)">Clipped',
    'checkbox "Gone"': f"{TICK} hidden><label for=c>Gone</label>",
    'checkbox "I accept': f"""<label>{TICK} hidden>I accept
        <a href=# onclick="{MISS}">all of the terms""",
    "clickable [": f"""<div onclick="{HIT}" style="width:300px;padding:40px">Card
        <button onclick="{MISS}" style="width:200px;height:99px">Delete</button></div>""",
    'button "Half"': f"""<button onclick="{HIT}" style="width:200px;height:99px">Half</button>
        <p onclick="{MISS}" style="position:absolute;left:70px;top:0;width:200px;height:200px">""",
    'link "Float"': f'<a href=# onclick="{HIT}"><b style=float:left>Float</b></a>',
    'clickable "Shadow"': f"""<p id=host></p><script>host.attachShadow({{mode: 'open'}}).innerHTML =
        '<b>Shadow</b>'; it = host.shadowRoot.firstChild</script>{LISTEN}""",
}


def test_what_takes_clicks_has_a_ref_and_is_reached(client, show):
    for label, html in CLICKABLE.items():
        state = client.call("browser:click", ref=ref_of(show(html), label.removesuffix("[")))
        assert state["title"] == "hit", label
        assert ("[checked]" in state["changes"]) == label.startswith("checkbox"), label


def test_a_click_on_a_card_avoids_what_only_a_listener_makes_live(client, show):
    state = show(f"""<div onclick="{HIT}" style="width:200px;padding:40px" aria-label=Card>Tea
        <div id=it style=height:99px>Delete</div></div>
        <script>it.addEventListener('click', event => {{ {MISS} }})</script>""")
    assert client.call("browser:click", ref=ref_of(state, "clickable "))["title"] == "hit"
    assert client.call("browser:click", ref=ref_of(state, '"Delete"'))["title"] == "miss"


def test_what_only_a_script_makes_live_has_its_state(client, show):
    state = show("""<div aria-expanded=false onclick="this.ariaExpanded = true">More</div>
        <div aria-disabled=true onclick=0>Send</div>""")
    assert state["snapshot"].endswith('clickable "Send" [disabled]')
    assert '"More" [expanded]' in client.call("browser:click", ref=ref_of(state, "More"))["changes"]


def test_keys_for_what_takes_no_focus_never_go_to_another_field(client, show, js):
    show("""<input id=field value=kept><p onclick=0>Card</p>
        <div class=cm-editor><div class=cm-content><div class=cm-line>read only""")
    client.call("browser:press", selector="p", key="x")
    client.call("browser:press", selector="input", key="End")
    assert "focus" in client.error("browser:press", selector="p", key="x").message
    assert "read-only" in client.error("browser:type", selector=".cm-editor", text="").message
    client.call("browser:press", selector="body", key="Escape")
    assert js("field.value") == "kept"


def test_choosing_an_option_that_is_chosen_keeps_it(client, show):
    show("""<ul role=listbox aria-multiselectable=true
        onclick="event.target.ariaSelected = event.target.ariaSelected !== 'true'">
        <li role=option aria-selected=true>Tea<li role=option>Milk</ul>""")
    state = client.call("browser:select", selector="ul", values=["Tea", "Milk"], snapshot=True)
    assert state["snapshot"].count("[selected]") == 2


def test_a_ref_outlasts_a_modal_and_is_not_offered_meanwhile(client, show, js):
    ref = ref_of(show(f'<div id=app><button onclick="{HIT}">Go</button></div>'), "Go")
    js("app.ariaHidden = 'true'")
    assert client.call("browser:snapshot")["snapshot"] == ""
    js("app.ariaHidden = null")
    assert client.call("browser:click", ref=ref)["title"] == "hit"
    assert ref_of(client.call("browser:snapshot"), "Go") == ref


def test_several_fields_are_set_in_one_call(client, site, show):
    state = show(f"""<form action="{site.add("done")}"><input name=who aria-label=Who>
        <select name=size aria-label=Size><option>S<option>L</select><label><input type=checkbox
        name=gift hidden>Gift</label><label><input type=checkbox name=ads checked>Ads</label>
        <input type=date name=due aria-label=Due><input type=submit hidden></form>""")

    def fields(**values):
        return [{"ref": ref_of(state, name), "value": value} for name, value in values.items()]

    stale = [*fields(Who="lost"), {"ref": "e999", "value": ""}]
    assert "Stale ref" in client.error("browser:fill", fields=stale).message
    assert "lost" not in client.call("browser:snapshot")["snapshot"]
    assert "Field 2 and" in client.error("browser:fill", fields=fields(Who="", Due="1/2")).message
    values = fields(Size="L", Gift=True, Ads=False, Due="2027-01-02", Who="Ada")
    url = client.call("browser:fill", fields=values, submit=True)["url"]
    assert url.endswith("?who=Ada&size=L&gift=on&due=2027-01-02")


def test_the_button_is_pressed_and_released_apart(client, show):
    show("""<body style=height:600px onmousedown="document.title = 'down'"
        onmouseup="document.title = `up at ${event.x}`"><b>Hold</b>""")
    assert client.call("browser:click", selector="b", phase="down")["title"] == "down"
    assert client.call("browser:click", x=300, y=99, phase="up")["title"] == "up at 300"


@pytest.mark.parametrize(
    "effect",
    [
        "setTimeout(() => out.hidden = false, 300)",
        "setTimeout(() => fetch('/').then(() => setTimeout(() => out.hidden = false, 99)), 99)",
        "field.parentNode.style.opacity = 0.5",
    ],
)
def test_typing_waits_for_the_suggestions(client, show, effect):
    show(f"""<div style="transition:opacity .2s" ontransitionend="out.hidden = false">City
        <input id=field oninput="{effect}"></div><p id=out hidden>Paris""")
    assert '+ "Paris"' in client.call("browser:type", selector="input", text="Pa")["changes"]


def test_a_pages_own_clocks_and_long_timers_are_not_waited_for(client, show, js):
    show("""<button onclick="setTimeout(() => {}, 60000)">Go</button><script>
        (function tick() { setTimeout(tick, 20) })();
        setInterval(() => setTimeout(() => {}, 99), 20);
        (async () => { for (;;) await new Promise(done => setTimeout(done, 20)) })();
        onmessage = () => setTimeout(() => postMessage(0), 30); postMessage(0);
        (function draw() { requestAnimationFrame(draw) })()</script>""")
    busy = "globalThis[Symbol.for('towline:settle')].isBusy()"
    assert js(f"await new Promise(done => setTimeout(done, 2300)); return {busy}") is False
    client.call("browser:click", selector="button")
    assert js(busy) is False
    assert js(f"dispatchEvent(new Event('input')); setTimeout(() => {{}}, 400); {busy}") is True


def test_a_transition_is_skipped_to_its_end_once_the_page_listens_for_that(client, show):
    show("""<p id=p style="transition:opacity 1s">Old</p><button onclick="p.style.opacity = 0.5;
        const began = performance.now(); setTimeout(() => p.ontransitionend = () =>
        p.innerText = performance.now() - began < 990 ? 'Early' : 'Late', 30)">Go</button>""")
    assert '+ "Early"' in client.call("browser:click", selector="button")["changes"]


def test_a_countdown_of_transitions_gets_no_further_than_by_waiting(client, show, js):
    show("""<p id=p style="transition:opacity 1s" ontransitionend="next()">0</p>
        <button onclick="began = performance.now(); next()">Go</button>
        <script>next = () => p.style.opacity = ++p.innerText % 2 / 2</script>""")
    client.call("browser:click", selector="button", snapshot=False)
    assert js("p.innerText - 1 - (performance.now() - began) / 1000") <= 1.2


@pytest.mark.parametrize(
    "script",
    [
        "function go() { p.style.opacity = 0.5; setTimeout(finish, 550) }",
        "function go() { if (++n < 2) setTimeout(go, 250); else finish() }",
        "function go() { if (++n > 1) return finish(); setTimeout(go, 250) }",
        "function go() { if (++n > 1) { finish() } else { setTimeout(go, 250) } }",
    ],
)
def test_a_timer_that_ends_a_fade_or_a_poll_is_waited_for(client, show, script):
    show(f"""<p id=p style="transition:opacity .6s">Old</p><button onclick=go()>Go</button>
        <script>n = 0; finish = () => p.innerText = 'New'; {script}</script>""")
    assert '+ "New"' in client.call("browser:click", selector="button")["changes"]


def test_work_in_many_short_steps_is_waited_for_and_a_slow_pulse_is_not(client, show, js):
    show("""<p id=p>0</p><button onclick="step(); pulse()">Go</button><script>
        function step() { if (++p.innerText < 12) setTimeout(step, 5) }
        function pulse() { setTimeout(pulse, 500) }</script>""")
    assert '+ "12"' in client.call("browser:click", selector="button")["changes"]
    busy = "globalThis[Symbol.for('towline:settle')].isBusy()"
    assert js(f"dispatchEvent(new Event('input')); pulse(); {busy}") is False


def test_a_selector_counts_matches_in_shadow_roots(client, show):
    show("""<button>One</button><input><p><template shadowrootmode=open><button>Two</button><input>
        </template></p>""")
    assert "2 elements" in client.error("browser:click", selector="button").message
    assert "2 elements" in client.error("browser:type", selector="input", text="a").message


def test_text_never_goes_to_a_field_that_takes_none(client, show, js):
    show("""<input id=a value=kept><input id=b value=fixed readonly><fieldset disabled>
        <input id=c></fieldset><input id=d hidden><script>free = () => {
        b.readOnly = c.parentNode.disabled = d.hidden = false }</script>""")
    for field in "bcd":
        js("b.readOnly = c.parentNode.disabled = d.hidden = true; a.focus()")
        js("setTimeout(free, 150)")
        client.call("browser:type", selector=f"#{field}", text=field)
        assert js(f"[a.value, {field}.value]") == ["kept", field]


def test_a_click_follows_an_element_that_scrolling_to_it_moves(client, show):
    show(f"""<body onscroll="it.style.marginLeft = '400px'"><p style=height:3000px></p>
        <button id=it onclick="{HIT}">Far</button>""")
    assert client.call("browser:click", selector="button")["title"] == "hit"


#: As the pointer leaves the menu, that closes, and Delete comes to where Save was.
SHIFTING = """<style>button { display: block; height: 40px }
    #menu:hover { height: 80px }</style><button id=menu>Menu</button><button id=save>Save</button>
    <button id=remove>Delete</button><script>log = []; for (const type of ['mousedown', 'click'])
    document.addEventListener(type, event => log.push(`${type} ${event.target.id}`))</script>"""


@pytest.mark.parametrize("selector", ["#save", "text=Save"])
def test_a_click_follows_an_element_that_the_pointers_leaving_moves(client, show, js, selector):
    show(SHIFTING)
    client.call("browser:hover", selector="#menu")
    client.call("browser:click", selector=selector)
    assert js("log") == ["mousedown save", "click save"]


def test_a_press_follows_an_element_that_the_pointers_leaving_moves(client, show, js):
    show(SHIFTING)
    client.call("browser:hover", selector="#menu")
    client.call("browser:click", selector="#save", phase="down")
    client.call("browser:click", phase="up")
    assert js("log") == ["mousedown save", "click save"]


def test_a_click_avoids_what_the_pointers_arrival_puts_in_its_way(client, show):
    show(f"""<div onclick="{HIT}" onmouseenter="it.hidden = false"
        style="width:300px;height:99px">Tea<button id=it hidden onclick="{MISS}"
        style="position:absolute;left:108px;width:99px;height:99px">Delete</button></div>""")
    assert client.call("browser:click", selector="div")["title"] == "hit"


def test_text_replaces_what_a_field_rewrites_as_it_gets_the_focus(client, show, js):
    show("""<input id=a value=1,000 onfocus="value = 1000">
        <input id=b value=1,000 onfocus="queueMicrotask(() => value = 1000)">
        <input id=c type=number value=1.50 onfocus="value = 1.5">""")
    for field in "abc":
        client.call("browser:type", selector=f"#{field}", text="7")
        assert js(f"{field}.value") == "7", field


def test_text_for_a_field_behind_a_modal_never_goes_to_the_modals(client, show, js):
    show("""<input id=a><p id=b contenteditable>Note</p><dialog id=modal><input id=own>
        <input id=c onfocus=own.focus()></dialog><script>modal.showModal()</script>""")
    for field in "abc":
        assert "focus" in client.error("browser:type", selector=f"#{field}", text="x").message
    assert js("own.value") == ""
