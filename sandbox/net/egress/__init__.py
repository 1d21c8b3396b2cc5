"""Outgoing connections: the network policy, a dialler that obeys it, and an HTTP proxy."""

from sandbox.net.egress.dialler import Egress, NetworkPolicy
from sandbox.net.egress.messages import Destination, Response
from sandbox.net.egress.proxy import Connect, Route, serve_proxy

__all__ = ["Connect", "Destination", "Egress", "NetworkPolicy", "Response", "Route", "serve_proxy"]
