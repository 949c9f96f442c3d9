"""Readers of the tables that people save. A doubtful file is refused, with the cause and the flag that settles it."""
