"""The built-in sweeps, installed as `hybrid_search_sweeps`."""
