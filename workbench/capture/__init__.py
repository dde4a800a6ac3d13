"""Watching a running program. Every private torch API is used here and nowhere else."""
