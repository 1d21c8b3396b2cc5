"""Programs that run in a pod before its supervisor does. Python 3.8, standard library only."""
