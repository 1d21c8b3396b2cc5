"""What runs on the other machine: Python 3.8 or later, standard library only."""
