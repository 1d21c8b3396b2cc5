"""The machinery between a call and its tool."""
