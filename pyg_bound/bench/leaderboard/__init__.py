"""Entries, their checks, the ranking, and the tables and site made from it."""
