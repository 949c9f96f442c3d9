"""For whom a treatment works: `study.py` reads the rows, `scores.py` estimates effects, and `subgroup.py` searches."""
