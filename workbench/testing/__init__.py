"""The pytest plugin. pytest loads it in every project, so it imports no torch until asked."""
