"""The one way out of a box: a policy, a dialler that obeys it, and an HTTP proxy on top."""

from sandbox.net.egress.dialler import Egress
from sandbox.net.egress.proxy import Connect, serve_proxy

__all__ = ["Connect", "Egress", "serve_proxy"]
