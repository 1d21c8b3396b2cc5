"""The address policy as a pure function: nothing here opens a socket."""

from contextlib import suppress
from ipaddress import IPv4Address, ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.net.egress.addresses import parse_host
from sandbox.net.egress.policy import Policy
from sandbox.net.egress.upstream import Upstream
from schemas.config import NetworkConfig
from schemas.errors import ConfigError, NotPermitted, Unavailable

PUBLIC = "93.184.216.34"
OWN = "93.184.216.99"


def judge(host, resolves_to=(), *, port=443, mode="public", allow=()):
    policy = Policy(NetworkConfig(mode=mode, allow=tuple(allow)))
    parsed = parse_host(host)
    policy.check_host(parsed, port)
    addresses = [parse_host(address) for address in resolves_to] or [parsed]
    return [str(a) for a in policy.select(parsed, port, addresses, {ip_address(OWN)})]


def permits(*args, **options):
    with suppress(NotPermitted):
        return bool(judge(*args, **options))
    return False


DENIED = """
    127.0.0.1 127.1 2130706433 0x7f000001 0x7f.1 0177.0.0.1 017700000001 127.0.0.1. 0 0.0.0.0
    １２７。０。０。１ 10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 169.254.169.254 0xa9fea9fe
    100.100.100.200 168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 [::1] ::ffff:127.0.0.1 ::ffff:7f00:1 ::127.0.0.1 ::ffff:0:10.0.0.1 fe80::1 fec0::1
    fc00::1 fd00:ec2::254 ff02::1 ff0e::1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1
"""


@pytest.mark.parametrize("address", [*DENIED.split(), OWN, f"::ffff:{OWN}", f"64:ff9b::{OWN}"])
def test_the_default_refuses_all_but_public_addresses(address):
    assert not permits(address)
    assert not permits("innocent.example", [address])


@pytest.mark.parametrize(
    "address", [PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2606:4700::1111", "172.32.0.1"]
)
def test_the_default_permits_public_addresses(address):
    assert permits(address)


def test_only_the_permitted_addresses_of_a_name_are_dialled():
    assert judge("mixed.example", ["127.0.0.1", PUBLIC, "10.0.0.1"]) == [PUBLIC]


@pytest.mark.parametrize(
    ("entry", "host", "address", "expected"),
    [
        ("example.com", "EXAMPLE.com.", PUBLIC, True),
        ("example.com", "www.example.com", PUBLIC, False),
        ("*.example.com", "a.b.example.com", PUBLIC, True),
        ("*.example.com", "example.com", PUBLIC, False),
        ("*.example.com", "badexample.com", PUBLIC, False),
        ("*.example.com", "git.example.com", "10.0.0.1", True),
        ("*.example.com", "evil.example.com", "127.0.0.1", False),
        ("*.example.com", "evil.example.com", OWN, False),
        ("localhost", "localhost", "127.0.0.1", True),
        ("example.com", "example.com", "169.254.169.254", False),
        ("example.com:443", "example.com", PUBLIC, True),
        ("example.com:80", "example.com", PUBLIC, False),
        ("bücher.example", "xn--bcher-kva.example", PUBLIC, True),
        ("10.0.0.0/8", "10.1.2.3", "10.1.2.3", True),
        ("10.0.0.0/8:22", "10.1.2.3", "10.1.2.3", False),
        ("10.0.0.0/8", "unlisted.example", "10.1.2.3", False),
        ("[::1]:443", "::1", "::1", True),
        ("fc00::/7", "fd00::1", "fd00::1", True),
        ("[fc00::/7]:443", "fd00::1", "fd00::1", True),
        ("169.254.0.7", "169.254.0.7", "169.254.0.7", True),
    ],
)
def test_allowlist_entries(entry, host, address, expected):
    assert permits(host, [address], mode="allowlist", allow=[entry]) is expected


def test_in_public_mode_a_network_opens_every_name_in_it():
    assert permits("git.corp", ["10.1.2.3"], allow=["10.0.0.0/8"])


def test_none_means_none():
    with pytest.raises(NotPermitted, match=r'example.com:443 .* box.network.mode is "none"'):
        judge("example.com", [PUBLIC], mode="none", allow=["example.com"])


@pytest.mark.parametrize("address", ["10.0.0.1", "::1", OWN, "169.254.0.7"])
def test_the_entry_that_a_refusal_suggests_works(address):
    with pytest.raises(NotPermitted, match=r"^db.corp:443 .*box.network.allow") as refusal:
        judge("db.corp", [address])
    assert permits("db.corp", [address], allow=[str(refusal.value).split('"')[1]])


@pytest.mark.parametrize(
    "entry",
    ["", "*", "a.*.com", "https://a.com", "a.com/x", "a.com:0", "a.com:x", "10.0.0.1/8", "10.1"],
)
def test_a_bad_entry_stops_the_start(entry):
    with pytest.raises(ConfigError, match=r"box.network.allow\[1\]"):
        Policy(NetworkConfig(allow=("fine.example", entry)))


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1))
def test_every_spelling_is_the_same_address(number):
    address = IPv4Address(number)
    octal = ".".join(f"0{byte:o}" for byte in address.packed)
    spellings = [str(number), hex(number), octal, f"::ffff:{address}", f"{address}."]
    assert {parse_host(spelling) for spelling in spellings} == {address}


@settings(derandomize=True, deadline=None)
@given(st.text() | st.text("0x17af.:[]% \r\n"))
def test_a_host_is_refused_or_canonical(text):
    try:
        host = parse_host(text)
    except ValueError:
        return
    assert parse_host(str(host)) == host
    assert set(str(host)) <= set("abcdefghijklmnopqrstuvwxyz0123456789.:_-")


@pytest.mark.parametrize(
    ("no_proxy", "direct"),
    [
        ("", False),
        ("*", True),
        ("other, example.com", True),
        (".example.com", True),
        ("*.example.com", True),
        ("ample.com", False),
        ("www.example.com:80", False),
        ("<local>,93.184.0.0/16", True),
    ],
)
def test_no_proxy(no_proxy, direct):
    upstream = Upstream({"HTTPS_PROXY": "proxy.corp:3128", "no_proxy": no_proxy})
    assert (upstream.proxy_for("www.example.com", 443, [ip_address(PUBLIC)]) is None) is direct


def test_the_port_picks_the_proxy_and_loopback_needs_none():
    upstream = Upstream({"http_proxy": "http://plain", "https_proxy": "https://secure"})
    assert upstream.proxy_for("a.example", 80, []).host == "plain"
    assert upstream.proxy_for("a.example", 443, []).port == 443
    assert upstream.proxy_for("localhost", 443, [ip_address("::1")]) is None


def test_an_unusable_proxy_is_named_without_its_password():
    with pytest.raises(Unavailable, match="all_proxy") as error:
        Upstream({"all_proxy": "socks5://me:secret@proxy"}).proxy_for("a.example", 443, [])
    assert "secret" not in str(error.value)
