"""Reasoning and wording that rules draw on."""
