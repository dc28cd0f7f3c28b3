"""The reference back end: every primitive on NumPy. It runs first sightings, and is the oracle in tests."""
