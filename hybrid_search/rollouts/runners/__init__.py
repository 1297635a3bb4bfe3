"""Env runners, which step envs and call the policy within one process. Each backend has one."""
