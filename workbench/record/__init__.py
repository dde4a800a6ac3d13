"""The records of a run, as plain data. Nothing here imports torch."""
