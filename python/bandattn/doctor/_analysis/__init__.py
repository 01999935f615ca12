"""Reading masks and errors out of results, and putting them in words."""
