"""The one model that every search leads to, and the only code that turns rows into predictions."""
