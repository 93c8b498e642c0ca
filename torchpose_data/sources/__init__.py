"""Sources: which images there are, and what is labelled in each."""
