"""Read tables as people save them: the clean file's result, or one line with the cause and the flag that settles it."""
