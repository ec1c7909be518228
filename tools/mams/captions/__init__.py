"""Caption files. The user's file is the truth, and a journal beside it holds what the file cannot."""
