"""The Python runner: the program that runs cells inside the user's interpreter."""
