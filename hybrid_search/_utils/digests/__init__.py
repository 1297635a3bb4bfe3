"""Digests of the user's modules, objects and data files.

They are stored with runs. A change to what is hashed makes every stored run appear to have used
other code.
"""
