"""The `Owner` value, and how plugins receive it."""

from hypothesis import given
from hypothesis import strategies as st

from sandbox.owner import Owner
from sandbox.server.backends import Backend
from sandbox.server.core.decorators import tool
from tests.harness import run_gateway

names = st.text('aA",\\/', max_size=3)
owners = st.builds(Owner, names, st.none() | names, st.booleans())


@given(st.lists(owners, min_size=20))
def test_keys_are_safe_file_names_and_equal_only_for_equal_owners(owners):
    assert len({owner.key.casefold() for owner in owners}) == len(set(owners))
    assert all(owner.key.isascii() and owner.key.isalnum() for owner in owners)


class Repositories(Backend):
    name = "repository"

    async def initialize(self, worker_id, config, session_owner):
        return {"name": session_owner.name}

    @tool("repository:save")
    def save(self, owner: str, session_info, session_owner):
        session_owner.require_storage()
        return [owner, session_info["name"], session_owner.token]


def test_a_plugin_gets_the_session_s_owner_beside_a_parameter_of_its_own_named_owner(tmp_path):
    config = {"resources": {"repository": {"backend_class": f"{__name__}.Repositories"}}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as main:
        with gateway.connect(token=main.call("ticket:create", owner="ann")["ticket"]) as ann:
            assert ann.call("repository:save", owner="python") == ["python", "ann", "main"]
            assert ann.error("repository:save", owner="x", session_owner="bo").code == -32602
        with gateway.connect(token=main.call("ticket:create")["ticket"]) as anonymous:
            assert anonymous.error("repository:save", owner="python").code == -32005
