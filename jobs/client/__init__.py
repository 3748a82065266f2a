"""Sending: from a call of `.send()` to the broker's confirm."""
