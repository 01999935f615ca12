"""`check`: from one case on one kernel to the findings of a whole sweep."""
