"""The stages that search a table for segments. `table_search.py` wires them."""
