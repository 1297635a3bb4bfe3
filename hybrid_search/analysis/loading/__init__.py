"""Finds run directories, loads them, and groups them into tasks and configurations."""
