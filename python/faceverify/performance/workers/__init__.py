"""Standalone scripts that run as subprocesses, some under another interpreter, so none imports another.

A worker imports a library only when it is selected, and prints its measurements as one line of JSON.
"""
