"""Tasks in real web apps, scripted so that they know only what an agent's tools have returned."""

import itertools
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote

from tests.rigs import web_apps

CODE = 'def area(r):\n    if r < 0:\n        raise ValueError("r")\n    return [3.14 * (r**2)]\n'
_user_numbers = itertools.count(40)


def delete_two_users(url, agent):
    agent.open(url)
    agent.fill({("textbox", "Username"): "admin", ("textbox", "Password"): "correct horse"})
    agent.click("button", "Log in", navigates=True)
    agent.click("link", "Users", navigates=True)
    tick = "Select this object for an action - user{:03}".format
    ticks = {("checkbox", tick(next(_user_numbers))): True for _ in range(2)}
    agent.fill(ticks | {("combobox", "Action"): ["Delete selected users"]})
    agent.click("button", "Go", navigates=True)
    agent.click("button", "Yes, I", navigates=True)
    agent.expect("Successfully deleted 2 users")


def run_a_cell(url, agent):
    agent.open(url)
    agent.click("button", "Python 3 (ipykernel)")
    agent.expect("| Idle")
    agent.write_code("", "print(sum(n * n for n in range(1000)))")
    agent.press("Shift+Enter")
    agent.expect("332833500")


def sign_up(url, agent):
    agent.open(url)
    agent.fill(
        {
            ("textbox", "Full name"): "Test User",
            ("textbox", "Email"): "user@example.com",
            ("radio", "Yearly"): True,
            ("checkbox", "I agree"): True,
        }
    )
    agent.click("combobox", "Plan")
    agent.click("option", "Team")
    agent.fill({("combobox", "Country"): "Fra"})
    agent.click("option", "France")
    agent.click("button", "Create account")
    agent.click("button", "Confirm")
    agent.expect("Saved: Test User, user@example.com, Team, France, yearly, agreed")


def replace_code(url, agent):
    agent.open(url)
    agent.write_in_monaco(CODE)
    agent.click("button", "Save")
    agent.expect(f"Saved {quote(CODE, safe='()*')}.")


def call_an_api(url, agent):
    agent.open(url)
    agent.click("button", "GET /pet-{id}.json")
    agent.click("button", "Try it out")
    agent.fill({("textbox", "id"): "7"})
    agent.click("button", "Execute")
    agent.expect("Biscuit")


def search_the_manual(url, agent):
    agent.open(url)
    agent.fill({("textbox", "Search"): "basicConfig"})
    agent.click("button", "Go", navigates=True)
    agent.click("link", "logging.basicConfig", navigates=True)
    agent.expect("A number of optional keyword arguments")


@contextmanager
def serve_tasks(directory):
    """Start the apps. Yields each task by its name, as a function of an agent."""
    directory.mkdir(exist_ok=True)
    with (
        web_apps.django(directory / "django") as django,
        web_apps.jupyterlab(directory / "jupyterlab") as jupyterlab,
        web_apps.static_site(directory / "site") as site,
    ):
        yield {
            "Django admin": partial(delete_two_users, django),
            "JupyterLab": partial(run_a_cell, jupyterlab),
            "MUI form": partial(sign_up, f"{site}/mui.html"),
            "Monaco": partial(replace_code, f"{site}/monaco.html"),
            "Swagger UI": partial(call_an_api, f"{site}/swagger.html"),
            "Sphinx": partial(search_the_manual, f"{site}/sphinx/"),
        }
