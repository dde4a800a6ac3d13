"""Looking for bugs that raise nothing. Each check reports incidents, and rules judge them."""
