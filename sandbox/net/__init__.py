"""Connections that leave the gateway: the egress policy and proxy, HTTP and SSH."""
