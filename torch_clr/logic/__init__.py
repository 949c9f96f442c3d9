"""Literals, terms and conditions over Boolean attributes or real columns."""
