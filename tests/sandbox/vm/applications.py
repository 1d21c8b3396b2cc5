"""Real X applications that tell what reached them."""

import base64
import io
import re
from contextlib import suppress

from PIL import Image

from tests.harness import wait_for

#: Far more distinct characters than a keyboard has spare keys.
CHINESE = (
    "清晨的河面上浮着一层薄雾，几条木船沿岸缓缓前行。纤夫们弯着腰，把粗绳搭在肩头，踩过湿滑的青石。"
    "远处村庄升起炊烟，孩子追赶黄狗，老人坐于桥边修补渔网，谁也没有留意天色已经渐渐明亮。"
)
#: Keeps the screen from settling, so that a call that waits for that can be cancelled in time.
RESTLESS = "xterm -e 'while sleep 0.02; do date +%N; done'"
SHIFT, LOCK, CONTROL, BUTTON_1 = 1, 2, 4, 256


def picture(image):
    opened = Image.open(io.BytesIO(base64.b64decode(image["data"])))
    assert (opened.size, Image.MIME[opened.format]) == (
        (image["width"], image["height"]),
        image["mime"],
    )
    return opened.convert("RGB")


def becomes(read, expected):
    with suppress(AssertionError):
        wait_for(lambda: read() == expected, 30)
    assert read() == expected


def open_terminal(client, path="typed", options=""):
    """An xterm that writes what is typed to a file. Returns its pid."""
    script = f"stty -icanon; exec cat > {path}"
    return client.call("vm:launch", command=f"exec xterm {options} -e '{script}'", timeout=60)[
        "pid"
    ]


class Events:
    """A window of xev's, which by default fills the screen."""

    def __init__(self, client, read=None, geometry="1280x800+0+0"):
        command = f"exec stdbuf -oL xev -geometry {geometry} -event keyboard -event mouse"
        log = client.call("vm:launch", command=command, timeout=60)["log"]
        self._read = read or (
            lambda path: client.sh(f"grep -A2 -E '^(Key|Button|Motion)' {path}; :")
        )
        self._log = log

    def all(self):
        """Each event as (kind, key or button, state, position)."""
        pattern = (
            r"^(\w+) event.*\n.*root:\((\d+),(\d+)\),\n +state (\w+), "
            r"(?:button (\d+)|keycode \d+ \(keysym \w+, (\w+)\)|is_hint)"
        )
        return [
            (kind, int(button) if button else key, int(state, 16), (int(x), int(y)))
            for kind, x, y, state, button, key in re.findall(pattern, self._read(self._log), re.M)
        ]

    def buttons(self):
        return [(kind[6:], what, at) for kind, what, _, at in self.all() if "Button" in kind]

    def keys(self):
        return [(kind[3:], what) for kind, what, _, _ in self.all() if "Key" in kind]

    def presses(self):
        """Presses of all but modifiers, with the modifiers that were on."""
        return [
            (what, state)
            for kind, what, state, _ in self.all()
            if "Press" in kind and not re.search("_L$|_Lock$", str(what))
        ]
