"""MAMS in UniVL."""
