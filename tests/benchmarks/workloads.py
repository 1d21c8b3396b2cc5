"""A call of every tool, at `n` times its usual size. The text is Python's standard library.

Each function here prepares the session for one resource, and yields its calls in turn.
"""

import base64
import difflib
import html
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tests.benchmarks.interfaces import FORK
from tests.sandbox.rag.corpus import labelled

EXCUSED = {
    "bash:feed": "it must share a socket with a bash:exec, whose row times the same path",
    "file:watch": "it never returns",
    "bash:watch": "it never returns, and repeats bash:jobs",
    "browser:watch_window": "it never returns, and repeats browser:tabs",
    "browser:watch": "it never returns; bench_browser counts its frames",
    "vm:watch": "it never returns; bench_vm times its frames",
}


@dataclass
class Work:
    tool: str
    #: A function is called before each run, off the clock, to prepare it and give its params.
    params: dict | Callable[[], dict]
    #: How large the job is. One without a size is run only once, at n = 1.
    size: str = ""
    #: The interfaces that can't make this call.
    without: tuple[str, ...] = ()


@cache
def functions():
    return labelled(1000)


def source(kilobytes):
    text = "\n\n".join(f"# {id} — «{summary}»\n{code}" for id, code, summary in functions())
    return text[: kilobytes * 1000]


def article(sections):
    return "".join(
        f"<h2>{html.escape(id)}</h2><p><a href='/{id}'>{html.escape(summary)}</a></p>"
        f"<pre>{html.escape(code)}</pre>"
        for id, code, summary in functions()[:sections]
    )


def after(call, tool, given, /, **params):
    """Params for a call that must follow another."""
    return lambda: (call(tool, **given), params)[1]


def bash(call, site, n):
    def job(command, **options):
        return {"job": call("bash:start", command=command, **options)["job"]}

    def ended_job():
        call("bash:read", **(started := job("cat text")), timeout=30)
        return started

    text, size = source(10 * n), f"{10 * n} kB"
    call("file:write", path="text", content=text)
    yield Work("bash:run", {"command": "cat text"}, f"{size} out")
    yield Work("bash:run", {"command": "wc", "stdin": text}, f"{size} in")
    yield Work("bash:exec", {"argv": ["cat", "text"]}, f"{size} out")
    yield Work("bash:exec", {"argv": ["wc"], "stdin": text}, f"{size} in")
    yield Work("bash:start", {"command": "true"})
    yield Work("bash:read", lambda: job("cat text") | {"timeout": 30}, size)
    yield Work("bash:attach", ended_job, size)
    yield Work("bash:input", job("cat > /dev/null") | {"data": text}, size)
    yield Work("bash:resize", job("cat", pty=True) | {"cols": 100, "rows": 30})
    yield Work("bash:stop", lambda: job("sleep 600"))
    yield Work("bash:jobs", {})


def file(call, site, n):
    text, size = source(7 * n), f"{7 * n} kB"
    for number, (id, code, _) in enumerate(functions()[: 100 * n]):
        call("file:write", path=f"tree{n}/{id.partition('.')[0]}/{number}.py", content=code)
    yield Work("file:write", {"path": "text", "content": text}, size)
    yield Work("file:read", {"path": "text", "limit": 10_000}, size)
    marked = {"path": "text", "content": text + "THE END"}
    edit = after(call, "file:write", marked, path="text", old="THE END", new="the end")
    yield Work("file:edit", edit, size)
    lines = text.splitlines(keepends=True)
    changed = [f"# {line}" if number % 50 == 25 else line for number, line in enumerate(lines)]
    diff = "".join(difflib.unified_diff(lines[:-5], changed[:-5], "a/text", "b/text"))
    yield Work("file:patch", after(call, "file:write", marked, patch=diff), size)
    yield Work("file:list", {"path": f"tree{n}", "glob": "*.py"}, f"{100 * n} files")
    yield Work("file:search", {"path": f"tree{n}", "pattern": r"raise \w+\(f"}, f"{100 * n} files")
    data = base64.b64encode(random.randbytes(7000 * n)).decode()
    yield Work("file:upload", {"path": "bytes", "data": data}, size)
    call("bash:run", command=f"head -c {500_000 * n} /dev/urandom > bytes")
    too_large_for = ("mcp",) if n > 1 else ()
    yield Work("file:download", {"path": "bytes"}, f"{500 * n} kB", without=too_large_for)


def code(call, site, n):
    lines = 100 * n
    python = f"for i in range({lines}): print(i, i ** 0.5)"
    yield Work("code:run", {"code": python}, f"{lines} prints")
    javascript = f"for (let i = 0; i < {lines}; i++) console.log(i, i ** 0.5)"
    yield Work("code:run", {"code": javascript, "language": "javascript"}, f"{lines} logs")
    yield Work("code:reset", after(call, "code:run", {"code": "x = 1"}))


FORM = """<title>Code</title><input id=name><input id=file type=file><a id=get href={} download>
    Save</a><select id=pick><option>a<option>b</select><button id=add onclick=this.innerText++>0
    </button><button id=ask onclick=confirm()>Ask</button><p id=from>Drag</p><p id=to>Drop</p>"""


def browser(call, site, n):
    form, size = FORM.format(site.add("notes")), f"{20 * n} sections"
    first, second = (site.add(form + article(20 * n)) for _ in range(2))

    def on_page(tool, params):
        return Work(f"browser:{tool}", params, size)

    def following(tool, given, **params):
        return after(call, f"browser:{tool}", given | {"snapshot": False}, **params)

    def one_tab():
        for tab in call("browser:tabs")["tabs"][1:]:
            call("browser:close_tab", tab=tab["id"], snapshot=False)
        return {"url": first}

    pages = itertools.cycle([first, second])
    yield on_page("navigate", lambda: {"url": next(pages)})
    call("browser:navigate", url=first)
    yield on_page("back", following("navigate", {"url": second}))
    call("browser:navigate", url=second)
    yield on_page("forward", following("back", {}))
    yield on_page("reload", {})
    yield on_page("snapshot", {})
    yield on_page("read", {})
    yield on_page("screenshot", {})
    yield on_page("wait", {"text": "Drop"})
    yield on_page("evaluate", {"expression": "[...document.links].map(link => link.href)"})
    yield on_page("click", {"selector": "#add"})
    yield on_page("hover", {"selector": "#add"})
    yield on_page("type", {"selector": "#name", "text": "Zoë Smith " * n})
    fields = [{"selector": "#name", "value": "Zoë"}, {"selector": "#pick", "value": "b"}]
    yield Work("browser:fill", {"fields": fields * n}, f"{2 * n} fields")
    yield on_page("press", {"selector": "#name", "key": "Home"})
    yield on_page("select", {"selector": "#pick", "values": ["b"]})
    yield on_page("drag", {"selector": "#from", "to_selector": "#to"})
    yield on_page("dialog", following("click", {"selector": "#ask"}))
    call("file:write", path="text", content=source(10 * n))
    yield on_page("upload", {"selector": "#file", "paths": ["text"]})
    turns = itertools.cycle([300, -300])
    yield on_page("scroll", lambda: {"delta_y": next(turns)})
    call("browser:click", selector="#name")  # or the spaces would press a button
    yield Work("browser:input", {"inputs": [{"type": "type", "text": "Zoë " * n}]})
    call("browser:click", selector="#get")
    yield Work("browser:downloads", {})
    each = f"for (let i = 0; i < {20 * n}; i++) "
    call("browser:evaluate", expression=each + "console.log('step', i)")
    yield Work("browser:console", {}, f"{20 * n} messages")
    call("browser:evaluate", expression=each + "fetch('?' + i)")
    yield Work("browser:network", {}, f"{20 * n} requests")
    call("browser:evaluate", expression=each + "localStorage[i] = document.links[i].text")
    yield Work("browser:export_state", {"path": "state.json"}, f"{20 * n} keys")
    call("browser:export_state", path="state.json")
    yield Work("browser:import_state", {"path": "state.json"}, f"{20 * n} keys")
    yield on_page("pdf", {"path": "page.pdf"})
    widths = itertools.cycle([1024, 1280])
    yield on_page("configure", lambda: {"viewport": {"width": next(widths), "height": 720}})
    yield on_page("new_tab", one_tab)
    call("browser:new_tab", url=first)
    yield Work("browser:tabs", {})
    tabs = itertools.cycle(tab["id"] for tab in call("browser:tabs")["tabs"])
    yield on_page("switch_tab", lambda: {"tab": next(tabs)})
    yield on_page("close_tab", following("new_tab", {}))


def vm(call, site, n):
    call("file:write", path="text", content=source(10))
    call("vm:launch", command="xterm -maximized -e 'cat text; cat > /dev/null'")
    point = {"x": 600, "y": 400}
    for tool in "click", "double_click", "right_click", "move":
        yield Work(f"vm:{tool}", point)
    yield Work("vm:mouse_down", after(call, "vm:mouse_up", point, **point))
    yield Work("vm:mouse_up", after(call, "vm:mouse_down", point, **point))
    shift = {"key": "Shift"}
    yield Work("vm:key_down", after(call, "vm:key_up", shift, **shift))
    yield Work("vm:key_up", after(call, "vm:key_down", shift, **shift))
    yield Work("vm:drag", {"x": 50, "y": 50, "to_x": 50 + 60 * n, "to_y": 90}, f"{60 * n} pixels")
    yield Work("vm:scroll", point | {"delta_y": 300 * n}, f"{300 * n} pixels")
    yield Work("vm:key", {"key": "Backspace", "repeat": 5 * n}, f"{5 * n} presses")
    yield Work("vm:type", {"text": source(1)[: 50 * n]}, f"{50 * n} characters")
    yield Work("vm:clipboard", {"text": source(n)}, f"{n} kB")
    region = {"x": 0, "y": 0, "width": 1280, "height": 80 * n}
    yield Work("vm:screenshot", {"region": region}, f"1280x{80 * n}")
    yield Work("vm:cursor_position", {})
    yield Work("vm:wait", {"seconds": 0})
    yield Work("vm:launch", {"command": "xterm"})


def rag(call, site, n):
    def documents(count):
        return [{"id": id, "text": code} for id, code, _ in functions()[:count]]

    def unseen(count):
        """A text that is stored already isn't embedded again."""
        return [d | {"text": f"{random.random()} {d['text']}"} for d in documents(count)]

    def stored_ids():
        call("rag:index", documents=documents(n), collection="scratch")
        return {"ids": [document["id"] for document in documents(n)], "collection": "scratch"}

    queries = itertools.cycle(summary for _, _, summary in functions())
    call("rag:index", documents=[*documents(30 * n), {"id": "long", "text": source(3 * n)}])
    yield Work("rag:search", lambda: {"query": next(queries)}, f"in {30 * n} documents")
    yield Work(
        "rag:batch_search",
        lambda: {"queries": [*itertools.islice(queries, 3 * n)]},
        f"{3 * n} queries",
    )
    yield Work("rag:get", {"id": "long"}, f"{3 * n} kB")
    yield Work("rag:index", lambda: {"documents": unseen(n)}, f"{n} documents")
    yield Work("rag:delete", stored_ids, f"{n} documents")
    yield Work("rag:collections", {})


def web(call, site, n):
    yield Work("search", {"query": "why are there two tides", "count": 10 * n}, f"{10 * n} results")
    yield Work("visit", {"url": site.add(article(100 * n))}, f"{100 * n} sections")
    yield Work("translate", {"text": source(2 * n), "target": "de"}, f"{2 * n} kB")


def gateway(call, site, n):
    """The gateway's own methods whose time could depend on what a session holds."""

    def change(count):
        script = f"mkdir -p saved; for n in $(seq {count}); do echo $RANDOM > saved/$n; done"
        call("bash:run", command=script)
        return {}

    def saved():
        return {"checkpoint": call("session:checkpoint", **change(1))["checkpoint"]}

    size = f"{100 * n} files"
    yield Work("session:checkpoint", lambda: change(100 * n), f"{size} changed")
    yield Work("session:checkpoint", lambda: change(1), f"1 of {size}")
    guests = ("async", "sync", "js", "cli")  # which have joined the session, and may not restore it
    yield Work("session:restore", saved(), size, without=guests)
    yield Work(FORK, saved(), size)
    yield Work("checkpoint:delete", saved, size)
    for each in call("checkpoint:list")["checkpoints"]:
        call("checkpoint:delete", checkpoint=each["checkpoint"])
    for _ in range(10 * n):
        saved()
    yield Work("checkpoint:list", {}, f"{10 * n} checkpoints")
    yield Work("workspace:list", {})
    yield Work("session:history", {"limit": 20 * n}, f"{20 * n} calls")
    yield Work("session:list", {})
    yield Work("session:network", {})
    yield Work("port:expose", {"port": 3000})
    yield Work("port:list", {})
    yield Work("port:close", after(call, "port:expose", {"port": 3000}, port=3000))


WORKLOADS = {each.__name__: each for each in (bash, file, code, browser, vm, rag, web, gateway)}
#: What `gateway` times. No model is offered them, and `tools:list` doesn't name them.
METHODS = {
    *("session:checkpoint", "session:restore", FORK, "checkpoint:delete", "checkpoint:list"),
    *("workspace:list", "session:history", "session:list", "session:network"),
    *("port:expose", "port:list", "port:close"),
}
