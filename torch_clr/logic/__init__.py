"""Literals, terms and conditions over Boolean attributes."""
