"""From a coded table to a fitted model: the searches of one fit, and the pass that counts and refits its rules."""
