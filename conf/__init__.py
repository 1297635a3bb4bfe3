"""The YAML defaults, installed as `hybrid_search_conf`."""
