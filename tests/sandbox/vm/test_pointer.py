from tests.sandbox.vm.applications import BUTTON_1, CONTROL, RESTLESS, Events, becomes, picture


def clicks(button, at, count=1):
    return [("Press", button, at), ("Release", button, at)] * count


def test_clicks_land_where_they_are_aimed_though_the_window_manager_lags(client):
    events = Events(client)
    pid = client.sh("pgrep -x openbox").strip()
    client.sh(f"while kill -STOP {pid}; do sleep 0.05; kill -CONT {pid}; sleep 0.002; done &")
    client.call("vm:click", x=100, y=200)
    client.call("vm:double_click", x=300, y=400)
    client.call("vm:right_click", x=1270, y=700)
    client.call("vm:move", x=500, y=500)
    client.call("vm:click", button="middle", count=3)
    client.call("vm:click", hold="ctrl")
    client.call("vm:click")
    becomes(
        events.buttons,
        clicks(1, (100, 200))
        + clicks(1, (300, 400), 2)
        + clicks(3, (1270, 700))
        + clicks(2, (500, 500), 3)
        + clicks(1, (500, 500), 2),
    )
    assert events.presses()[-2:] == [(1, CONTROL), (1, 0)]


def test_the_wheel_turns_a_notch_for_each_hundred_pixels(client):
    events = Events(client)
    at = (400, 300)
    client.call("vm:scroll", x=400, y=300, delta_y=300)
    client.call("vm:scroll", delta_y=-4.5)
    client.call("vm:scroll", delta_x=120)
    client.call("vm:scroll", delta_x=-200)
    becomes(events.buttons, clicks(5, at, 3) + clicks(4, at) + clicks(7, at) + clicks(6, at, 2))


def test_a_drag_moves_with_the_button_down(client):
    events = Events(client)
    client.call("vm:drag", x=100, y=100, to_x=700, to_y=400)
    client.call("vm:mouse_down", x=200, y=200, button="right")
    client.call("vm:move", x=250, y=250)
    client.call("vm:mouse_up", button="right")
    dragged = [("Press", 1, (100, 100)), ("Release", 1, (700, 400))]
    becomes(events.buttons, [*dragged, ("Press", 3, (200, 200)), ("Release", 3, (250, 250))])
    assert ("MotionNotify", "", BUTTON_1, (400, 250)) in events.all()


def test_a_window_can_be_dragged_by_its_title_and_closed(client):
    command = "xterm -bg red -geometry 40x10+0+0"
    pid = client.call("vm:launch", command=command, timeout=60)["pid"]
    client.call("vm:drag", x=100, y=10, to_x=700, to_y=410)
    becomes(lambda: picture(client.call("vm:screenshot")).getpixel((800, 520)), (255, 0, 0))
    client.call("vm:key", key="alt+F4")
    becomes(lambda: client.bash(f"kill -0 {pid}")["exit_code"], 1)


def test_a_cancelled_call_lets_go_of_its_button(client):
    client.call("vm:launch", command=RESTLESS)
    events = Events(client, geometry="200x200+0+0")
    call = client.start("vm:mouse_down", x=150, y=150, screenshot=True)
    becomes(events.buttons, [("Press", 1, (150, 150))])
    client.call("call:cancel", id=call)
    assert client.failure(call).code == -32800
    becomes(events.buttons, clicks(1, (150, 150)))


def test_a_point_off_the_screen_is_refused(client):
    events = Events(client)
    assert "1280x800" in client.error("vm:click", x=1280, y=10).message
    assert "1280x800" in client.error("vm:drag", x=100, y=100, to_x=5, to_y=800).message
    assert "both x and y" in client.error("vm:click", x=10).message
    client.call("vm:click", x=99, y=99)
    becomes(events.buttons, clicks(1, (99, 99)))
