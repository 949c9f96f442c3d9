"""The search for equations that groups of rows share."""
