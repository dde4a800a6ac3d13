"""Device memory: a ledger of what is alive, and a search for what holds it."""
