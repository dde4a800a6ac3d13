"""Saved traces. docs/format.md describes the file."""
