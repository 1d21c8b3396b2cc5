"""How little a result says: changes, views of long pages, and parts of a snapshot."""

import random
import re

from sandbox.server.backends.resources.browser.snapshot.changes import Reader
from sandbox.server.backends.resources.browser.snapshot.tree import Tree
from tests.rigs.chromium import ref_of

ROWS = "".join(
    f"<tr><td><input type=checkbox aria-label='Tick {n}'><td><a href=/{n}>user{n:03}</a><td>Staff"
    for n in range(100)
)
COUNT = "count.innerText = `${document.querySelectorAll(':checked').length} chosen`"
LIST = f'<p id=count>0 chosen</p><table onchange="{COUNT}">{ROWS}</table>'
MANUAL = "".join(
    f"<h2 id=s{n}>Section {n}</h2>" + f"<p>Some words in part {n}.</p>" * 40 for n in range(30)
)


def without_refs(text):
    return re.sub(r" \[ref=\w+\]", "", text)


def test_one_tick_in_a_long_list_tells_one_row(client, show):
    assert "user070" not in show(LIST)["snapshot"]
    found = client.call("browser:snapshot", find="USER070")
    row = 'row: checkbox "Tick 70"{} | link "user070" | "Staff"'.format
    assert without_refs(found["snapshot"]) == f"table\n {row('')}"
    state = client.call("browser:click", ref=ref_of(found, "Tick 70"))
    assert state["snapshot"] is None
    assert without_refs(state["changes"]).splitlines() == [
        '- "0 chosen"',
        '+ "1 chosen"',
        "  table",
        f"+  {row(' [checked] [active]')}",
    ]
    assert client.call("browser:hover", selector="#count")["changes"] == ""
    assert "user099" in client.call("browser:hover", selector="#count", snapshot=True)["snapshot"]


def test_changes_that_no_result_told_come_with_the_next(client, show, js):
    show("<p id=p>one</p><button onclick='p.after(`two`)'>Add</button>")
    client.call("browser:click", selector="button", snapshot=False)
    js("document.body.append('three')")
    client.call("browser:snapshot", find="one")
    changes = client.call("browser:hover", selector="p")["changes"]
    assert '+ "two"' in changes and '+ "three"' in changes


def test_a_long_page_opens_where_its_address_points(client, site):
    state = client.call("browser:navigate", url=f"{site.add(MANUAL)}#s20")
    above, heading, *lines, below = state["snapshot"].splitlines()
    assert above.startswith('… 820 more from offset 0, with "Section 0", "Section 1"')
    assert heading == 'heading "Section 20" [level=2]' and set(lines) == {
        '"Some words in part 20."'
    }
    assert f'offset {state["next_offset"]}, with "Section 21"' in below
    rest = client.call("browser:snapshot", offset=state["next_offset"])["snapshot"]
    assert len(lines) + rest.count("part 20") == 40


def test_scrolling_tells_the_position_and_what_came_into_view(client, show):
    show(LIST)
    state = client.call("browser:scroll", delta_y=700)
    assert state["scroll"]["y"] == 700 < state["scroll"]["max_y"]
    assert "user040" in state["changes"] and "user010" not in state["changes"]
    view = client.call("browser:snapshot", viewport=True)["snapshot"]
    assert "user040" in view and "user010" not in view and "user090" not in view

    box = ref_of(show(f"<div style='height:99px;overflow:auto'>{LIST}</div>"), "scroll=0")
    changes = client.call("browser:scroll", ref=box, delta_y=1000)["changes"]
    assert "[scroll=1000/" in changes and 2 < changes.count("user") < 8


def test_a_snapshot_of_an_element_or_of_matches(client, show):
    state = show("""<form aria-label=Pay><p>Card number</p><input name=n></form><ul>
        <li>Tea <button>Buy</button><li>Say "hi" <button>Buy</button></ul>
        <iframe srcdoc="<main><p>inner</p><p>text</main>"></iframe>""")

    def part(**params):
        return without_refs(client.call("browser:snapshot", **params)["snapshot"])

    form = 'form "Pay"\n "Card number"\n textbox "n"'
    assert part(ref=ref_of(state, "Pay")) == part(selector="form") == part(find="card") == form
    assert part(find=["tea", "nothing"]) == 'listitem\n "Tea"\n button "Buy"'
    assert part(find='say "hi"').endswith('button "Buy"')
    assert part(ref=ref_of(state, "main")) == 'main\n "inner"\n "text"'
    assert part(selector="form", find="Tea") == "… no matches"


def test_a_page_that_returns_after_a_modal_is_not_told_again(client, show):
    links = "".join(f"<a href=/{n}>Link {n}</a>" for n in range(9))
    state = show(f"""<button onclick=d.showModal()>Open</button>{links}<p id=p>Unsaved</p>
        <dialog id=d><button onclick="d.close(); p.innerText = 'Saved'">Save</button></dialog>""")
    opened = client.call("browser:click", ref=ref_of(state, "Open"))
    assert without_refs(opened["changes"]).startswith('- button "Open"\n- … 10 more\n+ dialog')
    closed = without_refs(client.call("browser:click", ref=ref_of(opened, "Save"))["changes"])
    assert closed.endswith('+ button "Open" [active]\n+ … 9 more, as before\n+ "Saved"')


def test_a_pages_errors_are_events_and_crowd_out_no_others(client, show):
    show("""<button onclick="alert('hi'); for (let n = 0; n < 50; n++)
        setTimeout(() => { throw new TypeError(`bad ${n >> 1}`) })">Go</button>""")
    events = client.call("browser:click", selector="button")["events"]
    assert [event["message"] for event in events] == [
        "hi",
        *(f"TypeError: bad {n}" for n in range(3)),
    ]


def tree(lines, in_view=slice(None)):
    seen = range(len(lines))[in_view]
    return Tree("".join(f"\n{int(n in seen)}{line}" for n, line in enumerate(lines)), (1, 1))


def last_changes(first, *later):
    reader = Reader(first)
    return [reader.catch_up(each, reveal=False) for each in later][-1].splitlines()


def test_rows_that_a_filter_leaves_or_brings_back_are_told_if_they_never_were():
    rows = [f'row: "user{n:03}" | "Staff"' for n in range(300)]
    page = tree(rows, slice(20))
    assert f"  {rows[70]}" in last_changes(page, tree(rows[70:71]))
    assert last_changes(page, tree([]), tree(rows[70:80])) == [f"+ {row}" for row in rows[70:80]]


def test_only_a_run_that_went_as_one_is_as_before():
    trees = [tree([f'"{letter}"' for letter in word]) for word in ["abcd", "", "xbyz", "", "abyz"]]
    assert last_changes(*trees) == ['+ "a"', '+ "b"', '+ "y"', '+ "z"']


def test_what_returns_in_view_is_not_left_out_with_what_is_above_it():
    links = [f'link "{n}"' for n in range(20)]
    page = tree([*links, *(f'"A new line, number {n}"' for n in range(300))], slice(10, 25))
    assert '+ link "10"' in last_changes(tree(links), tree([]), page)


def test_text_that_looks_like_the_focus_and_a_new_holder_are_changes():
    for old, new in [('"Ada [active]"', '"Ada"'), ("| Ada [active]", "| Ada")]:
        assert last_changes(tree([old]), tree([new])) == [f"- {old}", f"+ {new}"]
    flat, nested = (tree(['treeitem "A"', f'{indent}treeitem "B"']) for indent in ("", " "))
    assert last_changes(flat, nested) == ['  treeitem "A"', '+  treeitem "B"']
    assert last_changes(nested, flat) == ['+ treeitem "B"']


def test_a_change_that_could_be_anywhere_comes_with_a_line_before_it():
    old = ['"Order 1"', '"Open"', '"Order 2"', '"Open"']
    assert last_changes(tree(old), tree([*old[:3], '"Paid"'])) == [
        '  "Order 2"',
        '- "Open"',
        '+ "Paid"',
    ]
    name, city = 'textbox "Name" [ref=e1]', 'textbox "City" [ref=e2]'
    changes = last_changes(tree([name, city]), tree([name, '"Required"', city]))
    assert changes == [f"  {name}", '+ "Required"']


def test_every_new_line_is_told_and_a_reordering_is_a_change():
    rng = random.Random(7)
    for _ in range(500):
        old, new = ([f'"{rng.randrange(12)}"' for _ in range(rng.randrange(12))] for _ in "ab")
        changes = Reader(tree(old)).catch_up(tree(new), reveal=False).splitlines()
        assert bool(changes) == (old != new)
        assert {f"+ {line}" for line in set(new) - set(old)} <= set(changes)
