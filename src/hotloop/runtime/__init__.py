"""Records ops into traces, differentiates them, and runs each on the tier that suits it."""
